"""Two network namespaces joined by a veth pair: hosts that share a name and files, but no sockets."""

import contextlib
import ctypes
import json
import os
import secrets
import shutil
import subprocess
from dataclasses import dataclass

import pytest

from tests.ranks import init_group, run_placed

INTERFACE = "link0"
ADDRESSES = {"a": "192.0.2.1", "b": "192.0.2.2"}
_CLONE_NEWNET = 0x40000000


def _ip(*arguments):
    return subprocess.run(["ip", *arguments], capture_output=True, text=True, check=True, timeout=30).stdout


@dataclass(frozen=True)
class Link:
    namespaces: dict[str, str]

    def command(self, host, *words):
        return ["ip", "netns", "exec", self.namespaces[host], *words]

    def bytes_each_way(self):
        (facts,) = json.loads(_ip("-n", self.namespaces["a"], "-json", "-stats", "link", "show", INTERFACE))
        return facts["stats64"]["tx"]["bytes"], facts["stats64"]["rx"]["bytes"]

    def cut(self):
        _ip("-n", self.namespaces["b"], "link", "set", INTERFACE, "down")

    def throttle(self, rate):
        shaper = ["tbf", "rate", rate, "burst", "64kb", "limit", "8mb"]
        for name in self.namespaces.values():
            command = ["tc", "-n", name, "qdisc", "add", "dev", INTERFACE, "root", *shaper]
            if (result := subprocess.run(command, capture_output=True, text=True, timeout=30)).returncode:
                pytest.skip(f"cannot slow a link down: {result.stderr.strip()}")

    def run(self, body, placement, **options):
        """Runs ranks in the namespaces, where nothing tells them which host they are on."""

        def body_in_namespace(rank):
            with open(f"/run/netns/{self.namespaces[placement[rank]]}") as namespace:
                entered = ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET)
                assert entered == 0, os.strerror(ctypes.get_errno())
            init_group(rank, len(placement), timeout=600)
            return body(rank)

        env = {"MYEXT_HOST_ID": "", "GLOO_SOCKET_IFNAME": INTERFACE}
        return run_placed(body_in_namespace, placement, backend=None, env=env, **options)


@contextlib.contextmanager
def linked_namespaces():
    if shutil.which("ip") is None:
        pytest.skip("making network namespaces needs iproute2")
    names = {host: f"myext-test-{secrets.token_hex(4)}-{host}" for host in ADDRESSES}
    with contextlib.ExitStack() as cleanup:
        try:
            for name in names.values():
                _ip("netns", "add", name)
                cleanup.callback(_ip, "netns", "delete", name)
            peer = ["peer", "name", INTERFACE, "netns", names["b"]]
            _ip("-n", names["a"], "link", "add", INTERFACE, "type", "veth", *peer)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make linked network namespaces: {error.stderr.strip()}")
        for host, name in names.items():
            _ip("-n", name, "address", "add", f"{ADDRESSES[host]}/24", "dev", INTERFACE)
            _ip("-n", name, "link", "set", "lo", "up")
            _ip("-n", name, "link", "set", INTERFACE, "up")
        yield Link(names)
