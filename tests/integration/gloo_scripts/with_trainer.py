import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

torch.manual_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=40, **sizes))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(40, (50, 8))]

arguments = TrainingArguments(
    "output", use_cpu=True, ddp_backend="gloo", num_train_epochs=1, learning_rate=0.01
)
trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
trainer.train()
result = {"weights": model.state_dict(), "loss": trainer.evaluate()["eval_loss"]}
