import pytest
import torch
from torch.distributed import pipelining

from tests.integration.training import CPU_ONLY, STEPS, batch, make_model, make_optimizer, train, weights_of
from tests.ranks import run_ranks


@pytest.mark.parametrize("schedule_type", [pipelining.ScheduleGPipe, pipelining.Schedule1F1B])
def test_a_block_on_each_rank_learns_what_one_process_does(schedule_type):
    def body(rank):
        block = make_model()[rank]
        stage = pipelining.PipelineStage(block, rank, num_stages=3, device=torch.device("cpu"))
        schedule = schedule_type(stage, n_microbatches=4, loss_fn=torch.nn.functional.mse_loss)
        optimizer = make_optimizer(block.parameters())
        for step in STEPS:
            inputs, targets = batch(step)
            optimizer.zero_grad()
            schedule.step(*[inputs] * stage.is_first, target=targets if stage.is_last else None)
            optimizer.step()
        return weights_of(block)

    weights = [weight for of_block in run_ranks(body, 3, env=CPU_ONLY) for weight in of_block]
    torch.testing.assert_close(weights, train(make_model()))
