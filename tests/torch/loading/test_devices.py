"""Models that are larger than one device."""

import json
import os
import subprocess
import sys

import pytest
import torch
import transformers

import unweight
from unweight.torch import backends
from unweight.torch.loading import device_map as placement

from tensors import assert_same_bits, save_llama

IDS = torch.tensor([[1, 50, 7, 150, 3]])
SIZES = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4}


@pytest.fixture
def placed(cli, monkeypatch):
    """Says where a load would put each unit on a machine with GPUs, and then keeps it here."""
    save_llama("source", **SIZES)
    cli("compress", "source", "-o", "bundle")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(placement, "backend_for", lambda gpu: backends.cuda)

    def placed(device_map, resident="palette", **options):
        found, fill = {}, placement.DeviceMap.__init__

        def note(self, *args):
            fill(self, *args)
            found.update({path: str(device) for path, device in self.devices.items()})
            self.devices = dict.fromkeys(found, torch.device("cpu"))

        with monkeypatch.context() as patch:
            patch.setattr(placement.DeviceMap, "__init__", note)
            size = unweight.from_pretrained(
                "bundle", resident, device_map=device_map, **options
            ).get_memory_footprint()
        return [found[f"model.layers.{i}"] for i in range(4)], found, size

    return placed


def test_auto_counts_compressed_sizes(placed):
    dense = transformers.AutoModelForCausalLM.from_pretrained("source").get_memory_footprint()
    room = int(0.85 * dense)
    layers, _, size = placed("auto", max_memory={0: room, "cpu": "1GB"})
    assert layers == ["cuda:0"] * 4 and size <= room
    room = int(0.78 * dense)
    assert placed("auto", max_memory={0: room, "cpu": "1GB"})[0] == [*["cuda:0"] * 3, "cpu"]
    assert placed("auto", "huffman", max_memory={0: room, "cpu": "1GB"})[0] == ["cuda:0"] * 4
    with pytest.raises(unweight.UnweightError, match="finds no room"):
        placed("auto", max_memory={0: dense // 2})


def test_auto_knows_that_huffman_saves_nothing_on_stock_operators(placed, monkeypatch):
    monkeypatch.setattr(placement, "backend_for", lambda gpu: backends.stock)
    dense = transformers.AutoModelForCausalLM.from_pretrained("source").get_memory_footprint()
    room = {0: int(0.755 * dense), "cpu": "1GB"}
    assert placed("auto", "huffman", max_memory=room)[0] == [*["cuda:0"] * 3, "cpu"]
    monkeypatch.setattr(placement, "backend_for", lambda gpu: backends.cuda)
    assert placed("auto", "huffman", max_memory=room)[0] == ["cuda:0"] * 4


def test_several_gpus_share_it_and_tied_layers_stay_together(placed):
    layers, found, _ = placed("auto", max_memory={0: "1GB", 1: "1GB"})
    assert layers == ["cuda:0", "cuda:0", "cuda:1", "cuda:1"]
    assert (found["model.norm"], found["lm_head"]) == ("cuda:1", found["model.embed_tokens"])
    assert placed("sequential", max_memory={0: "1GB", 1: "1GB"})[0] == ["cuda:0"] * 4
    assert placed({"": 1, "model.layers.2": "cpu"})[0] == ["cuda:1", "cuda:1", "cpu", "cuda:1"]
    with pytest.raises(unweight.UnweightError, match="gives no device for"):
        placed({"model.layers": 0})


@torch.no_grad()
def test_activations_follow_the_layers(cli, monkeypatch):
    """Without a GPU, "cpu" and "cpu:0" are the only two devices that both compute."""
    save_llama("source")
    cli("compress", "source", "-o", "bundle")
    moves, move = [], placement._Mover.inputs
    monkeypatch.setattr(
        placement._Mover, "inputs", lambda s, *a: moves.append(str(s.device)) or move(s, *a)
    )
    split = unweight.from_pretrained(
        "bundle", device_map={"": "cpu", "model.layers.1": "cpu:0"}, exact=True
    )
    assert_same_bits(split(IDS).logits, unweight.from_pretrained("bundle", exact=True)(IDS).logits)
    assert moves.count("cpu:0") == 1 and split.hf_device_map["model.layers.1"] == "cpu:0"
    inputs = placement._Mover(torch.device("meta")).inputs(split, (IDS,), {"pair": (IDS, 3)})
    assert inputs[0][0].is_meta and inputs[1]["pair"][0].is_meta


RANK = """
import json, torch, torch.distributed as dist, unweight

def held(model):
    return sum(p.packed.nbytes for p in model.model.layers.parameters() if hasattr(p, "packed"))

ids, results = torch.tensor([[1, 50, 7, 150, 3]]), {}
for name in ("llama", "qwen3_moe"):
    for exact in (False, True):
        whole = unweight.from_pretrained(name, exact=exact)
        shard = unweight.from_pretrained(name, exact=exact, tp_plan="auto")
        with torch.no_grad():
            ours, expected = shard(ids).logits.float(), whole(ids).logits.float()
        results[f"{name} {exact}"] = {
            "error": float((ours - expected).norm() / expected.norm()),
            "share": held(shard) / held(whole),
            "tokens": shard.generate(ids, max_new_tokens=4, do_sample=False).tolist(),
        }
        torch.manual_seed(dist.get_rank())
        results[f"{name} {exact}"]["tokens"] += shard.generate(
            ids, max_new_tokens=4, do_sample=True
        ).tolist()
try:
    shard(ids.roll(dist.get_rank()))
    raise SystemExit("the ranks ran different tokens")
except unweight.UnweightError as error:
    assert "different tokens" in str(error)
open(f"rank{dist.get_rank()}.json", "w").write(json.dumps(results))
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_two_ranks(cli, tmp_path):
    save_llama("a", **SIZES, attention_bias=True, mlp_bias=True)
    model = transformers.LlamaForCausalLM.from_pretrained("a")
    for name, bias in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(bias, std=0.1)
    model.save_pretrained("a")
    sizes = SIZES | {
        "vocab_size": 151,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "mlp_only_layers": [0],
    }
    transformers.Qwen3MoeForCausalLM(
        transformers.Qwen3MoeConfig(**sizes)
    ).bfloat16().save_pretrained("b")
    (
        cli("compress", "a", "-o", "llama"),
        cli("compress", "b", "--for", "inference", "-o", "qwen3_moe"),
    )
    (tmp_path / "rank.py").write_text(RANK)
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
    ]
    loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    settings = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }
    run = subprocess.run(
        [*torchrun, *loopback, "rank.py"], env=settings, capture_output=True, text=True, timeout=200
    )
    assert run.returncode == 0, run.stderr[-3000:]
    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2))
    assert len(first) == 4
    for case in first:
        assert first[case]["tokens"] == second[case]["tokens"]
        for rank in (first, second):
            assert rank[case]["error"] < 0.02 and 0.49 < rank[case]["share"] < 0.51


def test_one_process_is_told_to_use_torchrun(cli, monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    save_llama("bundle")
    with pytest.raises(unweight.UnweightError, match="torchrun"):
        unweight.from_pretrained("bundle", tp_plan="auto")
