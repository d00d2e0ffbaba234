import deepspeed
import torch

# Spares compiling a kernel that only inference uses.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed("gloo")
result = {}
for stage in (1, 2, 3):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(10, 15), torch.nn.Tanh(), torch.nn.Linear(15, 10))
    zero = {"stage": stage, "reduce_bucket_size": 100, "allgather_bucket_size": 100}
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": 0.1,
        "zero_optimization": {**zero, "stage3_param_persistence_threshold": 0},
    }
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.Adam(model.parameters()), config=config
    )
    for rows in torch.randn(engine.world_size, 4, 4, 10)[engine.global_rank]:
        engine.backward(torch.nn.functional.mse_loss(engine(rows), rows))
        engine.step()
    with deepspeed.zero.GatheredParameters(model.parameters()):
        result[stage] = [parameter.detach().clone() for parameter in model.parameters()]
