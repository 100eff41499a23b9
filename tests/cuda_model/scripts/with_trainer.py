"""Hugging Face's Trainer on a tiny GPT-2, with mixed precision and accumulation."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

config = GPT2Config(vocab_size=64, n_positions=8, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)
model.register_forward_pre_hook(lambda *_: torch.cuda._sleep(20_000_000))
options = TrainingArguments(
    output_dir="output",
    max_steps=100,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    bf16=True,
    logging_steps=5,
    report_to="none",
)
tokens = torch.arange(8)
Trainer(model, options, train_dataset=[{"input_ids": tokens, "labels": tokens}] * 2000).train()
