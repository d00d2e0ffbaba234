import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

accelerator = Accelerator(cpu=True)
torch.manual_seed(0)
model = torch.nn.Linear(10, 10)
loader = DataLoader(TensorDataset(*torch.randn(2, 50, 10)), batch_size=4, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters()), loader)

predictions = []
for inputs, targets in loader:
    optimizer.zero_grad()
    outputs = model(inputs)
    accelerator.backward(torch.nn.functional.mse_loss(outputs, targets))
    optimizer.step()
    predictions.append(accelerator.gather_for_metrics(outputs.detach()))
accelerator.wait_for_everyone()
result = {"weights": model.state_dict(), "predictions": torch.cat(predictions)}
