"""Hugging Face's Trainer on a tiny GPT-2, with accumulation, evaluation and a checkpoint."""

import os

import toy
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed

args = toy.arguments()


class Texts(toy.Points):
    def __getitem__(self, index):
        tokens = (super().__getitem__(index)[0].abs() * 100).long()
        return {"input_ids": tokens, "labels": tokens}


class Losses(TrainerCallback):
    def on_log(self, _, state, control, logs, **others):
        if "loss" in logs:
            toy.log(args, loss=logs["loss"])


set_seed(0)
config = GPT2Config(vocab_size=4096, n_positions=8, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
options = TrainingArguments(
    output_dir=os.path.join(args.log, "output"),
    use_cpu=True,
    ddp_backend="gloo",
    max_steps=12,
    per_device_train_batch_size=args.batch,
    per_device_eval_batch_size=args.batch,
    gradient_accumulation_steps=2,
    eval_strategy="epoch",
    logging_steps=1,
    report_to="none",
)
trainer = Trainer(
    GPT2LMHeadModel(config),
    options,
    train_dataset=Texts(args, 2 * toy.SAMPLES),
    eval_dataset=Texts(args, 16),
    callbacks=[Losses()],
)
trainer.train()
