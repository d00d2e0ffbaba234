"""A training script for torchrun and the Hugging Face Trainer. Its argument is "ddp" or "fsdp"."""

import sys

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

tokenizer = AutoTokenizer.from_pretrained("pretrained")
model = AutoModelForCausalLM.from_pretrained("pretrained")
texts = [tokenizer(" ".join("abc"[(line + at) % 3] for at in range(4 + line % 5))) for line in range(32)]
sharding = {"fsdp": True, "fsdp_config": {"fsdp_version": 2}} if sys.argv[1] == "fsdp" else {}
arguments = TrainingArguments(
    "checkpoint",
    per_device_train_batch_size=2,
    max_steps=4,
    logging_steps=1,
    save_steps=1,
    save_total_limit=1,
    use_cpu=not torch.cuda.is_available(),
    disable_tqdm=True,
    **sharding,
)
collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
Trainer(model, arguments, train_dataset=texts, data_collator=collator).train()
