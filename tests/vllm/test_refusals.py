import dataclasses
from types import SimpleNamespace

import pytest
import torch
from vllm import EngineArgs
from vllm.config import CUDAGraphMode
from vllm.model_executor.model_loader import BaseModelLoader
from vllm.model_executor.models.mistral import MistralForCausalLM
from vllm_cpu_stand_ins import cpu_fused_moe

from unweight import UnweightError
from unweight.integrations.vllm import config, methods, probe, refusals, update

from engines import BUNDLE, PACKED, TRANSFER, compress, edited, engine, tiny_model


def refusal(model, **options):
    """The one line that stops start-up."""
    with pytest.raises(UnweightError) as caught, engine(model, **options):
        pass
    (line,) = str(caught.value).splitlines()
    return line


@pytest.mark.parametrize(
    "removed, named",
    [
        ("model.layers.1.mlp.down_proj.weight", "model.layers.1.mlp.down_proj.weight"),
        (
            "model.layers.0.self_attn.k_proj.weight",
            "part of model.layers.0.self_attn.qkv_proj.weight",
        ),
        ("model.layers.0.self_attn.v_proj.bias", "part of model.layers.0.self_attn.qkv_proj.bias"),
        ("model.norm.weight", "model.norm.weight"),
        ("lm_head.weight", "lm_head.weight"),
    ],
)
def test_a_missing_weight(llama, tmp_path, removed, named):
    folder = edited(llama, tmp_path / "model", lambda tensors: tensors.pop(removed))
    assert refusal(folder, **PACKED) == f"{folder}: lacks {named}"
    bundle = compress(folder, tmp_path / "bundle")
    assert refusal(bundle, **BUNDLE) == f"{bundle}: lacks {named}"


def test_a_missing_expert(tmp_path):
    whole = tiny_model(tmp_path / "whole", "mixtral", num_local_experts=4)
    name = "model.layers.1.block_sparse_moe.experts.2.w3.weight"
    line = refusal(edited(whole, tmp_path / "model", lambda tensors: tensors.pop(name)), **PACKED)
    assert "lacks part of model.layers.1." in line and line.endswith("w13_weight")


@pytest.mark.parametrize(
    "name, dtype",
    [("model.layers.1.mlp.up_proj.weight", "float16"), ("model.norm.weight", "float32")],
)
def test_a_source_that_would_be_rounded(llama, tmp_path, name, dtype):
    def widen(tensors):
        tensors[name] = tensors[name].to(getattr(torch, dtype)) * 1.001

    folder = edited(llama, tmp_path / "model", widen)
    cause = f"{name} is {dtype}, which vLLM would round to bfloat16"
    assert cause in refusal(folder, **PACKED)
    assert cause in refusal(compress(folder, tmp_path / "bundle"), **BUNDLE)


@pytest.mark.parametrize("pattern", ["*.safetensors", "generation_config.json"])
def test_a_damaged_bundle(llama, tmp_path, pattern):
    bundle = compress(llama, tmp_path / "bundle")
    (file,) = bundle.glob(pattern)
    data = bytearray(file.read_bytes())
    data[data.index(b"1") if file.suffix == ".json" else len(data) // 2] ^= 2
    file.write_bytes(data)
    line = refusal(bundle, **BUNDLE, **PACKED)
    assert line.startswith(str(bundle)) and "damaged" in line


def test_a_bundle_without_its_load_format(llama, tmp_path):
    bundle = compress(llama, tmp_path / "bundle")
    assert refusal(bundle, **PACKED) == f"{bundle}: is a bundle; pass --load-format unweight"


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"load_format": "dummy"}, "cannot serve --load-format dummy"),
        ({"cpu_offload_gb": 1}, "cannot serve --cpu-offload-gb"),
        ({"weight_transfer_config": {"backend": "nccl"}}, "the weight-transfer backend nccl"),
        ({"enable_lora": True}, "cannot serve LoRA on experts"),
        ({"model_loader_extra_config": {"bass": "x"}, **BUNDLE}, "has 'bass'"),
    ],
)
def test_a_feature_that_is_not_served(moe, options, cause):
    assert cause in refusal(moe, **options, **PACKED)


def test_experts_that_are_not_swiglu(tmp_path):
    sizes = {"moe_intermediate_size": 64, "num_local_experts": 4, "head_dim": 32}
    folder = tiny_model(tmp_path, "gpt_oss", **sizes)
    assert "whose experts have the activation swigluoai" in refusal(folder, **PACKED)


def with_new_setting(settings, name, default, value):
    """As a later vLLM might have them."""
    known = [
        (f.name, object, dataclasses.field(default=f.default)) for f in dataclasses.fields(settings)
    ]
    later = dataclasses.make_dataclass("Later", [*known, (name, object, default)], kw_only=True)
    new = object.__new__(later)
    vars(new).update(vars(settings) | {name: value})
    return new


def test_a_setting_of_experts_that_is_not_known(moe, monkeypatch):
    def check(layer, prefix, stock=refusals.check_experts):
        layer.moe_config = with_new_setting(layer.moe_config, "gate_shift", 0, 1)
        stock(layer, prefix)

    monkeypatch.setattr(refusals, "check_experts", check)
    assert "whose experts have gate_shift=1" in refusal(moe, **PACKED)


def test_a_feature_that_is_not_known(llama, monkeypatch):
    def check(settings, stock=refusals.check_config):
        stock(with_new_setting(settings, "paging_config", None, {}))

    monkeypatch.setattr(refusals, "check_config", check)
    assert "cannot serve --paging-config" in refusal(llama, **PACKED)


def test_experts_whose_answer_is_not_that_of_their_name(moe, monkeypatch):
    def swapped(out, x, gate_up, *rest):
        cpu_fused_moe(out, x, gate_up.roll(gate_up.shape[1] // 2, 1), *rest)

    monkeypatch.setattr(torch.ops._C, "cpu_fused_moe", swapped)
    assert "give another answer than SwiGLU" in refusal(moe, **PACKED)


def test_a_vllm_that_goes_round_the_hook(llama, monkeypatch):
    config.UnweightConfig()
    monkeypatch.setattr(BaseModelLoader, "create_model", BaseModelLoader.create_model.__wrapped__)
    assert "builds a model without `create_model`" in refusal(llama, **PACKED)


def test_a_model_with_nothing_to_pack(llama, monkeypatch):
    monkeypatch.setattr(methods, "MIN_FEATURES", 1000)
    line = refusal(llama, hf_overrides={"head_dtype": "float32"}, **PACKED)
    assert "has no weight that --quantization unweight can pack" in line


def test_updates_to_frozen_weights(llama):
    frozen = {"custom_ops": ["none"], "inductor_compile_config": {"max_autotune": True}}
    assert "the compiler has frozen" in refusal(llama, compilation_config=frozen, **TRANSFER)


def test_updates_to_a_model_that_reworks_its_weights(mistral, monkeypatch):
    monkeypatch.setattr(MistralForCausalLM, "process_weights_after_loading", lambda _: 0, False)
    assert "MistralForCausalLM, which reworks its weights" in refusal(mistral, **TRANSFER)


def test_updates_to_a_layer_that_reshapes_its_weight(mistral, monkeypatch):
    def load_weights(model, weights, stock=MistralForCausalLM.load_weights):
        loaded = stock(model, weights)
        model.model.norm.weight.data = model.model.norm.weight.data[None]
        return loaded

    monkeypatch.setattr(MistralForCausalLM, "load_weights", load_weights)
    assert "RMSNorm, which reworks its weight at start" in refusal(mistral, **TRANSFER)


def test_updates_in_a_vllm_whose_hooks_have_changed(llama, monkeypatch):
    monkeypatch.setattr(update, "_finalize", lambda model, device: None)
    assert "cannot update a model in this vLLM (TypeError" in refusal(llama, **TRANSFER)


def test_experts_of_an_unknown_class_that_cannot_be_compared(moe, monkeypatch):
    monkeypatch.setattr(probe, "UnquantizedFusedMoEMethod", None)
    monkeypatch.setattr(probe, "RoutedExperts", object)
    assert "unknown class and cannot be compared" in refusal(moe, **PACKED)


@pytest.mark.parametrize("mode", CUDAGraphMode)
def test_updates_under_cuda_graphs(llama, monkeypatch, mode):
    """The platform only says that it is CUDA, for the length of the check."""
    settings = EngineArgs(str(llama), **PACKED, **TRANSFER).create_engine_config()
    settings.compilation_config.cudagraph_mode = mode
    monkeypatch.setattr(refusals, "current_platform", SimpleNamespace(is_cuda=lambda: True))
    if mode is CUDAGraphMode.NONE:
        return refusals.check_config(settings)
    with pytest.raises(UnweightError, match="under CUDA graphs; pass --enforce-eager"):
        refusals.check_config(settings)
