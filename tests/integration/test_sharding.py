"""FSDP, DeviceMesh, DTensor and distributed checkpoints."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, StateDictType, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.integration.training import (
    CPU_ONLY,
    STEPS,
    assert_ranks_learn,
    calls_served,
    make_model,
    make_optimizer,
    train,
    weights_of,
)
from tests.ranks import run_ranks


def whole_world():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def shard(model, mesh, **options):
    for block in model:
        fully_shard(block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def split_layers(model, mesh):
    return parallelize_module(model, mesh, {"*.0": ColwiseParallel(), "*.2": RowwiseParallel()})


def test_fsdp2():
    def body(rank):
        weights = train(shard(make_model(), whole_world()), rank, 3)
        assert any(call.startswith("reduce_scatter") for call in calls_served())
        return weights

    assert_ranks_learn(train(make_model()), body, 3)


def test_fsdp2_reducing_in_bfloat16():
    def body(rank):
        policy = MixedPrecisionPolicy(reduce_dtype=torch.bfloat16)
        weights = train(shard(make_model(), whole_world(), mp_policy=policy), rank, 3)
        assert any("bfloat16" in call for call in calls_served())
        return weights

    assert_ranks_learn(train(make_model()), body, 3, rtol=0, atol=2e-3)


def test_fsdp2_with_a_gradient_divide_factor():
    def body(rank):
        model = fully_shard(make_model(), mesh=whole_world())
        model.set_gradient_divide_factor(6)
        return train(model, rank, 3)

    model = make_model()
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: gradient / 2)
    assert_ranks_learn(train(model), body, 3)


def test_fsdp2_replicated_over_a_second_dimension():
    def body(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        return train(shard(make_model(), mesh), rank, 4)

    assert_ranks_learn(train(make_model()), body, 4)


def test_fsdp1_loads_a_sharded_state_dict():
    def body(rank):
        trained, fresh = (FullyShardedDataParallel(make_model(), device_id=torch.device("cpu")) for _ in "ab")
        train(trained, rank, 3)
        for model in (trained, fresh):
            FullyShardedDataParallel.set_state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
        fresh.load_state_dict(trained.state_dict())
        with FullyShardedDataParallel.summon_full_params(fresh):
            return weights_of(fresh)

    assert_ranks_learn(train(make_model()), body, 3)


def test_fsdp1_loads_a_sharded_state_dict_on_a_rank_that_holds_no_shard():
    def body(rank):
        saved, fresh = (torch.nn.Linear(2, 1) for _ in "ab")  # One row, for three ranks.
        torch.nn.init.constant_(saved.weight, 3)
        saved, fresh = (
            FullyShardedDataParallel(each, device_id=torch.device("cpu")) for each in (saved, fresh)
        )
        for model in (saved, fresh):
            FullyShardedDataParallel.set_state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
        fresh.load_state_dict(state := saved.state_dict())
        assert state["weight"].to(torch.float64).device.type == "cpu"
        with FullyShardedDataParallel.summon_full_params(fresh):
            return fresh.weight.tolist(), len(state["weight"].local_shards())

    assert run_ranks(body, 3) == [([[3, 3]], shards) for shards in (1, 0, 0)]


def test_tensor_parallelism():
    assert_ranks_learn(train(make_model()), lambda rank: train(split_layers(make_model(), whole_world())), 2)


def test_tensor_parallelism_inside_fsdp2():
    def body(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        assert dist.get_backend(mesh.get_group("tensor")) == "myext"
        model = shard(split_layers(make_model(), mesh["tensor"]), mesh["data"])
        return train(model, mesh.get_local_rank("data"), 2)

    assert_ranks_learn(train(make_model()), body, 4)


def test_a_dtensor_is_scattered_and_resharded_unevenly():
    whole = torch.arange(35.0).reshape(5, 7)

    def body(rank):
        by_rows = distribute_tensor(
            whole if rank == 0 else torch.zeros_like(whole), whole_world(), [Shard(0)]
        )
        return by_rows.redistribute(placements=[Shard(1)]).to_local().clone()

    torch.testing.assert_close(run_ranks(body, 3, env=CPU_ONLY), whole.chunk(3, dim=1))


@pytest.mark.parametrize("in_background", [False, True])
def test_a_checkpoint_of_three_ranks_resumes_on_two(tmp_path, in_background):
    def make_sharded():
        model = shard(make_model(), whole_world())
        return model, make_optimizer(model.parameters())

    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def begin(rank):
        model, optimizer = make_sharded()
        train(model, rank, 3, optimizer=optimizer, steps=STEPS[:2])
        if in_background:
            state = state_of(model, optimizer)
            saving = dcp.async_save(state, checkpoint_id=tmp_path, process_group=dist.new_group())
            train(model, rank, 3, optimizer=optimizer, steps=STEPS[2:])
            saving.result()
        else:
            dcp.save(state_of(model, optimizer), checkpoint_id=tmp_path)

    def resume(rank):
        model, optimizer = make_sharded()
        state = state_of(model, optimizer)
        dcp.load(state, checkpoint_id=tmp_path)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        return train(model, rank, 2, optimizer=optimizer, steps=STEPS[2:])

    run_ranks(begin, 3, env=CPU_ONLY)
    assert_ranks_learn(train(make_model()), resume, 2)
