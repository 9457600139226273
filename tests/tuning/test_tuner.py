import re
from pathlib import Path

import pytest
import torch

import unweight
from unweight.plans import Choice, Setting, read_plan
from unweight.tuning import search, tuner

from tensors import assert_same_bits, save_llama

CPU = torch.device("cpu")
IDS = torch.tensor([[1, 50, 7, 150, 3]])


@pytest.fixture
def bundle(cli, monkeypatch):
    save_llama(
        "source",
        hidden_size=256,
        intermediate_size=1024,
        num_hidden_layers=6,
        num_key_value_heads=4,
    )
    cli("compress", "source", "-o", "bundle")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)  # Each thread has scratch.
    monkeypatch.setattr(search, "CONFIRMING_ROUNDS", 3)
    monkeypatch.setattr(search, "MAX_SWEEPS", 1)
    monkeypatch.setattr(tuner, "FINAL_ROUNDS", 3)
    return "bundle"


def held_bytes(model):
    return sum(t.untyped_storage().nbytes() for t in (*model.parameters(), *model.buffers()))


def test_a_planted_cost_ends_up_in_the_plan_and_the_layers(bundle):
    model, lines = unweight.from_pretrained(bundle), []
    mlp = model.model.layers[4].mlp

    def timer(size):
        down_is_best = mlp.down_proj.choice_for(size).kernel == {1: "panels", 16: "torch"}[size]
        return 10 - 4 * down_is_best - (mlp.gate_proj.choice_for(size).pipeline == "full")

    plan, rates, _ = tuner.tune(model, CPU, [1, 16], timer, say=lines.append)
    assert [re.search(r"(\w+) \(", line)[1] for line in lines[:4]] == [
        "gate_proj",
        "up_proj",
        "down_proj",
        "q_proj",
    ]
    assert plan.batches[16][Setting("model.layers.*.mlp.down_proj", "palette")] == Choice(
        "direct", "torch"
    )
    assert rates == {1: (0.1, pytest.approx(0.2)), 16: (1.6, pytest.approx(3.2))}
    kernels = [mlp.down_proj.choice_for(tokens).kernel for tokens in (1, 2, 8, 9, 16, 17)]
    assert kernels == ["panels", "auto", "auto", "torch", "torch", "auto"]


@pytest.mark.slow
def test_tune_then_run_the_plan(cli, bundle, caplog):
    result = cli("tune", bundle, "--batch-sizes", "1,5", "-o", "plans/p.toml")
    assert re.search(r"Before +After", result.stdout) and "gate_proj" in result.stderr
    plan = read_plan(Path("plans/p.toml"))
    assert (plan.measured, sorted(plan.batches), plan.hard_layers) == (True, [1, 5], ())
    planned, default = (unweight.from_pretrained(bundle, plan=p) for p in ("plans/p.toml", None))
    torch.testing.assert_close(planned(IDS).logits, default(IDS).logits, atol=0.03, rtol=0.03)
    assert not caplog.messages


@pytest.mark.slow
def test_a_budget_between_the_two_sizes_is_kept(cli, bundle):
    large, small = (held_bytes(unweight.from_pretrained(bundle, r)) for r in ("palette", "huffman"))
    budget = large - 1
    report = cli.json("tune", bundle, "--batch-sizes", "1", "--memory-budget", budget)
    model = unweight.from_pretrained(bundle, plan="plan.toml", exact=True)
    assert small < held_bytes(model) < min(large, report["memory_bytes"])
    assert report["memory_bytes"] <= budget
    forms = [layer.mlp.up_proj.packed.resident for layer in model.model.layers]
    assert set(forms) == {"palette", "huffman"}
    assert report["hard_layers"] == [f"model.layers.{i}" for i in range(6) if forms[i] == "huffman"]
    assert_same_bits(model(IDS).logits, unweight.from_pretrained(bundle, exact=True)(IDS).logits)


def test_the_smallest_budget_is_named_and_is_enough(cli, bundle):
    line = cli("tune", bundle, "--memory-budget", "1.5 MiB", status=1).stderr
    assert "budget of 1,572,864 bytes is too small" in line and not Path("plan.toml").exists()
    smallest = re.search(r"is ([\d,]+)$", line)[1]
    cli("tune", bundle, "--memory-budget", int(smallest.replace(",", "")) - 1, status=1)
    model = unweight.from_pretrained(bundle)

    def full_decode_is_fastest(size):
        return 2 - (model.model.layers[0].mlp.up_proj.choice_for(size).pipeline == "full")

    budget = int(smallest.replace(",", ""))
    plan, _, memory = tuner.tune(model, CPU, [16], full_decode_is_fastest, budget)
    assert memory == budget and len(plan.hard_layers) >= 6


def test_bad_outputs_and_sizes(cli, bundle):
    Path("notes.toml").write_text("keep = true")
    assert "notes.toml: exists and is no plan" in cli.error("tune", bundle, "-o", "notes.toml")
    assert "notes.toml" in cli.error("tune", bundle, "-o", "notes.toml/plan.toml")
    plan, _, _ = tuner.tune(unweight.from_pretrained(bundle), CPU, [1], lambda size: 1.0, None)
    Path("plan.toml").write_text(plan.to_toml())
    assert "plan.toml: already exists; pass --force" in cli.error("tune", bundle)
    assert "budget" in cli("tune", bundle, "--force", "--memory-budget", 1, status=1).stderr
    assert "expected a size" in cli("tune", bundle, "--memory-budget", "lots", status=2).stderr
