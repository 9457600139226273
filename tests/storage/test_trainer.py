"""The recipe in docs/python.md, as it is written there."""

import re
import shutil
from pathlib import Path

import torch
import transformers

import unweight

from tiny_models import tiny_model

PAGE = Path(__file__).parents[2] / "docs" / "python.md"


def new_trainer(folder):
    ids = torch.randint(100, (8, 16), generator=torch.Generator().manual_seed(0))
    settings = transformers.TrainingArguments(
        folder,
        max_steps=3,
        save_steps=2,
        save_total_limit=1,
        per_device_train_batch_size=2,
        learning_rate=1e-2,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    rows = [{"input_ids": row, "labels": row} for row in ids]
    return transformers.Trainer(tiny_model("llama").train(), settings, train_dataset=rows)


def bits(trainer):
    return torch.cat([p.detach().flatten() for p in trainer.model.parameters()]).view(torch.int16)


def test_a_run_that_is_resumed_from_a_bucket_ends_on_the_same_bits(bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saving, resuming = re.findall(r"(?ms)^# Needs a Trainer.*?(?=^```)", PAGE.read_text())
    names = {"trainer": (first := new_trainer("first"))}
    exec(saving, names)
    assert (
        unweight.verify(f"{bucket.url}/run/checkpoint-3", "first/checkpoint-3")["for"] == "archive"
    )
    shutil.rmtree("first")

    second, steps = new_trainer("second"), []
    second.model.register_forward_hook(lambda *_: steps.append(None))
    exec(resuming, names | {"trainer": second})
    assert len(steps) == 1 and torch.equal(bits(second), bits(first))
