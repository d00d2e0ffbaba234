"""A dry run leaves DDP, FSDP, DTensor and pipelines as it found them."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch.distributed import fsdp, pipelining
from torch.distributed._composable import replicate
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import torch_ext

from .jobs import run_job, sample
from .parallel import Net, Step, fsdp1, fsdp2, mesh, pipeline, tensor_parallel


def power_sgd(model):
    wrapper = DistributedDataParallel(model)
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.1)
    wrapper.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return wrapper


WRAPPERS = {
    "fsdp2": fsdp2,
    "fsdp2_that_keeps_bfloat16_weights": lambda model: fsdp2(
        model, reshard_after_forward=False, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float)
    ),
    "fsdp1": fsdp1,
    "fsdp1_with_original_parameters": lambda model: fsdp1(
        model, use_orig_params=True, sharding_strategy=fsdp.ShardingStrategy.SHARD_GRAD_OP
    ),
    "fsdp1_in_bfloat16": lambda model: fsdp1(
        model, mixed_precision=fsdp.MixedPrecision(torch.bfloat16), forward_prefetch=True
    ),
    "tensor_parallel": tensor_parallel,
    "power_sgd": power_sgd,
    "ddp_with_a_static_graph": lambda model: DistributedDataParallel(model, static_graph=True),
    "ddp": lambda model: DistributedDataParallel(model, gradient_as_bucket_view=True),
    "ddp_that_finds_unused": lambda model: DistributedDataParallel(model, find_unused_parameters=True),
    "replicate": replicate,
}


def dry_forward(model, x):
    with torch_ext.dry_run(), torch.no_grad():
        model(x)


def dry_forward_with_a_graph(model, x):
    with torch_ext.dry_run():
        return model(x)


def dry_failure(model, x):
    with pytest.raises(KeyError), torch_ext.dry_run():
        model(x, fails=True)


DISTURBANCES = (
    dry_forward,
    dry_forward_with_a_graph,
    dry_failure,
    torch_ext.analyze,
    lambda model, x: torch_ext.analyze(Step(model), x),
)


@contextlib.contextmanager
def accumulating(model):
    if hasattr(model, "set_requires_gradient_sync"):
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)
    else:
        with getattr(model, "no_sync", contextlib.nullcontext)():
            yield


def train(wrap, disturb):
    torch.manual_seed(0)
    model, losses, kept = wrap(Net()), [], []
    optimizer = torch.optim.SGD(model.parameters(), 0.01, foreach=False)
    for step in range(4):
        x = sample(dist.get_rank(), step)
        if step < 3:
            kept.append(disturb("between steps", model))
        if step == 1:
            with torch.no_grad():
                losses.append(model(x))
            kept.append(disturb("after evaluation", model))
        if step == 2:
            with accumulating(model):
                model(x + 1).backward()
                kept.append(disturb("while accumulating", model))
        losses.append(model(x))
        if step in (0, 2):
            kept.append(disturb("before backward", model))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).tolist()


@pytest.mark.parametrize("name", WRAPPERS)
def test_training_goes_on_bit_for_bit(name):
    def body(rank):
        def disturb(moment, model):
            # Any rank takes the first. Rank 1 takes the others alone, and must stay in step with rank 0.
            disturbances = DISTURBANCES if rank == 1 else DISTURBANCES[:1]
            if moment == "before backward" and name in ("ddp_with_a_static_graph", "ddp_that_finds_unused"):
                disturbances = disturbances[:4]  # Their reducers allow no second backward.
            return [disturbance(model, sample(9, 9)) for disturbance in disturbances]

        assert train(WRAPPERS[name], disturb) == train(WRAPPERS[name], lambda *_: None)

    run_job(body, 2)


def test_zero_grad_clears_a_dry_step_after_evaluation():
    def body(rank):
        def disturb(moment, model):
            if moment == "after evaluation" and rank == 1:
                with torch_ext.dry_run():
                    model(sample(9, 9)).backward()
                model.zero_grad()

        for name in ("fsdp1", "fsdp1_with_original_parameters", "fsdp2"):
            assert train(WRAPPERS[name], disturb) == train(WRAPPERS[name], lambda *_: None), name

    run_job(body, 2)


def test_an_optimizer_step_inside_a_dry_run_stays_written():
    def body(rank):
        model, x = fsdp2(Net()), sample(0, 0)
        with torch.no_grad():
            before = model(x)  # Leaves the root's weights gathered.
        with torch_ext.dry_run():
            model(x).backward()
            torch.optim.SGD(model.parameters(), 1.0).step()
        with torch.no_grad():
            after = model(x)
            model.reshard()
            assert before != after == model(x)

    run_job(body, 2)


def test_a_sharded_model_refuses_another_world_size():
    def body(rank):
        for wrap in (fsdp1, fsdp2, tensor_parallel):

            def disturb(moment, model, wrap=wrap):
                with pytest.raises(RuntimeError, match="sharded over 2 ranks, but their group has 8"):
                    torch_ext.analyze(model, sample(0, 0), world_size=8)
                if wrap is not tensor_parallel:
                    with pytest.raises(RuntimeError, match="sharded over 2"), torch_ext.dry_run(8):
                        model(sample(0, 0))

            assert train(wrap, disturb) == train(wrap, lambda *_: None)

    run_job(body, 2)


def test_dtensor_does_not_remember_another_worlds_mesh():
    def total():
        shard = distribute_tensor(torch.arange(5.0), mesh(), [Shard(0)], src_data_rank=None)
        return len(shard.view(5, 1).to_local()), shard.sum().full_tensor().item()

    def body(rank):
        results = []
        for _ in range(2):
            with torch_ext.dry_run(2, 1 - rank):
                results.append(total())
            results.append(total())
        return results

    assert run_job(body, 2) == [[(2, 14), (3, 10)] * 2, [(3, 6), (2, 10)] * 2]


def test_a_live_pipeline_goes_on_after_one_ranks_dry_steps():
    def body(rank):
        def losses(dry_rank):
            torch.manual_seed(0)
            step, found = pipeline(pipelining.Schedule1F1B, ["input_args"]), []
            for _ in range(2):
                if rank == dry_rank:
                    with torch_ext.dry_run():
                        step()
                found += step()
            return found

        assert losses(0) == losses(1) == losses(None)

    run_job(body, 2)
