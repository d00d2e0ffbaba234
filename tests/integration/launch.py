"""Gives forked ranks the environment that torchrun would, for code that makes its own process group."""

import socket

import torch.distributed as dist

from tests.ranks import run_ranks


def run_as_torchrun(body, world_size, env=None, **options):
    """Like `run_ranks` without a group. This process hosts the store, as torchrun's agent does."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )

    def environment(rank):
        variables = {
            "RANK": rank,
            "LOCAL_RANK": rank,
            "GROUP_RANK": 0,
            "WORLD_SIZE": world_size,
            "LOCAL_WORLD_SIZE": world_size,
            "MASTER_ADDR": store.host,
            "MASTER_PORT": store.port,
            "OMP_NUM_THREADS": 1,
            "TORCHELASTIC_RUN_ID": "test",
            "TORCHELASTIC_RESTART_COUNT": 0,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            **(env(rank) if callable(env) else env or {}),
        }
        return {name: str(value) for name, value in variables.items()}

    return run_ranks(body, world_size, backend=None, env=environment, **options)
