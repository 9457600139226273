"""A quantized load gives transformers' own model, or is refused in one line."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

import unweight

from tensors import assert_same_bits, save_llama

IDS = torch.arange(8)[None]
stock = transformers.AutoModelForCausalLM.from_pretrained
pytestmark = pytest.mark.filterwarnings("ignore")


def mark_as_quantized(**settings):
    file = Path("model/config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": settings}))


@pytest.mark.slow
@pytest.mark.parametrize("is_saved", [False, True])
def test_four_bits(cli, is_saved):
    pytest.importorskip("bitsandbytes")
    save_llama("model", intermediate_size=128)
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_quant_storage=torch.bfloat16
    )
    folder, options = "model", {"quantization_config": settings}
    if is_saved:
        stock(folder, **options).save_pretrained("saved")
        folder, options = "saved", {}
    cli("compress", folder, "-o", "bundle")
    model = unweight.from_pretrained("bundle", exact=True, **options)
    assert model.lm_head.packed and model.is_loaded_in_4bit
    assert_same_bits(model(IDS).logits, stock(folder, **options)(IDS).logits)


def test_an_fp8_checkpoint_that_is_dequantized(cli, monkeypatch):
    save_llama("model", intermediate_size=128)
    state = safetensors.torch.load_file("model/model.safetensors")
    for name in [name for name in state if name.endswith("proj.weight")]:
        state[f"{name}_scale_inv"] = torch.full([size // 32 for size in state[name].shape], 0.25)
        state[name] = (4 * state[name]).to(torch.float8_e4m3fn)
    safetensors.torch.save_file(state, "model/model.safetensors", {"format": "pt"})
    mark_as_quantized(quant_method="fp8", weight_block_size=[32, 32])
    cli("compress", "model", "-o", "bundle")

    def options():
        return {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)}

    def look(self, model, **_):
        kinds.update(map(type, model.parameters()))

    kinds = set()
    with monkeypatch.context() as patch:
        patch.setattr(transformers.quantizers.HfQuantizer, "postprocess_model", look)
        unweight.from_pretrained("bundle", **options())
    assert kinds == {torch.nn.Parameter}  # A quantizer's kernels need real memory.
    model = unweight.from_pretrained("bundle", exact=True, **options())
    assert model.model.layers[0].mlp.up_proj.packed
    assert_same_bits(model(IDS).logits, stock("model", **options())(IDS).logits)


@pytest.mark.parametrize(
    ("method", "options", "cause"),
    [
        ("torchao", {}, "is quantized with torchao"),
        ("aqlm", {}, "requires AQLM"),
        ("fp8", {"tp_plan": "auto"}, "cannot take tp_plan"),
        ("fp8", {"gguf_file": "model.gguf"}, "gguf_file is for transformers"),
    ],
)
def test_refusals(cli, method, options, cause):
    save_llama("model")
    mark_as_quantized(quant_method=method)
    with pytest.raises(unweight.UnweightError, match=cause) as error:
        unweight.from_pretrained("model", **options)
    assert "\n" not in str(error.value)
