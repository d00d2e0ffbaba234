import ignite.distributed as idist
import torch
from ignite.engine import create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import MeanSquaredError
from torch.utils.data import TensorDataset

idist.initialize("gloo")
torch.manual_seed(0)
model = idist.auto_model(torch.nn.Linear(10, 10))
optimizer = idist.auto_optim(torch.optim.Adam(model.parameters()))
loader = idist.auto_dataloader(TensorDataset(*torch.randn(2, 50, 10)), batch_size=8)

create_supervised_trainer(model, optimizer, torch.nn.MSELoss()).run(loader, max_epochs=2)
metrics = create_supervised_evaluator(model, {"error": MeanSquaredError()}).run(loader).metrics
result = {"weights": model.state_dict(), "metrics": metrics}
