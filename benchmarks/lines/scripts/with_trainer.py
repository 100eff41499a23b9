"""A job under Hugging Face's Trainer with one fault, which its argument names."""

import difflib
import re
import tempfile
import time

import torch
import transformers
from common import FAULT, watch

words = " ".join(str(k * k) for k in range(40_000))


def collate(rows):
    if FAULT == "trainer_collator":
        with watch:
            re.sub(r"(\d)\1", r"\1", words)  # GUILTY trainer_collator
    return {"input_ids": torch.stack(rows), "labels": torch.stack(rows)}


class Scoring(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        if FAULT == "trainer_metric":
            guess, truth = outputs.logits.argmax(-1).flatten().tolist(), inputs["labels"].flatten().tolist()
            with watch:
                self.ratios.append(difflib.SequenceMatcher(None, guess * 4, truth * 4).ratio())  # GUILTY trainer_metric
        return outputs.loss


class Upload(transformers.TrainerCallback):
    def on_step_end(self, *args, **kwargs):
        if FAULT == "trainer_callback":
            with watch:
                time.sleep(0.01)  # GUILTY trainer_callback
        watch.steps += 1


config = transformers.GPT2Config(vocab_size=256, n_positions=64, n_embd=64, n_layer=2, n_head=2)
with tempfile.TemporaryDirectory() as folder:
    options = transformers.TrainingArguments(
        folder,
        max_steps=50,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        remove_unused_columns=False,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
    )
    rows = list(torch.randint(256, (1024, 48)))
    trainer = Scoring(transformers.GPT2LMHeadModel(config), options, collate, rows, callbacks=[Upload()])
    trainer.ratios = []
    trainer.train()
