import copy
import gc
import json
import mmap
import pickle
import sys
import weakref
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers

import unweight
from unweight.bundle.reader import Bundle
from unweight.torch.loading.tensors import FileTensor

from samples import flip_bit
from tensors import assert_same_bits

IDS = torch.tensor([[1, 50, 7, 199, 3], [9, 9, 4, 0, 77]])
SIZES = {
    "vocab_size": 200,
    "hidden_size": 128,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


@pytest.fixture
def make(cli, tmp_path):
    """Saves a tiny random model and compresses it. Returns the original, as loaded from disk."""

    def make(kind="llama", *options, dtype=torch.bfloat16, shard="1GB", **changes):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **SIZES | changes)
        model = transformers.AutoModelForCausalLM.from_config(config).to(dtype)
        model.generation_config.repetition_penalty = 1.25
        model.save_pretrained(tmp_path / "source", max_shard_size=shard)
        cli("compress", "source", "-o", "bundle", *options)
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "source")

    return make


def logits(model):
    with torch.no_grad():
        return model(IDS).logits


def test_shards_and_generation_settings(make, purpose):
    original = make("llama", "--for", purpose, shard="100KB")
    model = unweight.from_pretrained("bundle", exact=True)
    assert type(model) is type(original)
    assert any(type(module) is unweight.Linear for module in model.modules())
    assert_same_bits(logits(model), logits(original))
    assert model.generation_config.repetition_penalty == 1.25


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_no_dense_matrix_is_built_or_kept(make, purpose, mode, monkeypatch):
    original = make("llama", "--for", purpose, tie_word_embeddings=True, intermediate_size=256)
    read_blob, read_dense = Bundle.read_blob, []
    monkeypatch.setattr(Bundle, "read_blob", lambda *a: read_dense.append(a[2]) or read_blob(*a))
    monkeypatch.delattr("unweight.torch.backends.cpu.decode_rows")
    with mode():
        model = unweight.from_pretrained("bundle")
        torch.testing.assert_close(logits(model), logits(original), atol=0.02, rtol=0.02)
    assert read_dense and all("norm" in name or "header" in name for name in read_dense)
    assert model.lm_head.packed and model.lm_head.weight is model.model.embed_tokens.weight
    assert model.get_memory_footprint() < 0.77 * original.get_memory_footprint()


def test_raw_matrices_are_compressed_at_load(make):
    original = make("llama", "--only", "mlp")
    model = unweight.from_pretrained("bundle", exact=True)
    assert type(model.lm_head) is unweight.Linear
    assert_same_bits(logits(model), logits(original))


def test_a_mount_that_refuses_to_map(make, monkeypatch):
    original = make("llama", "--for", "inference")
    anonymous = mmap.mmap

    def refuse_files(descriptor, *args, **kwargs):
        if descriptor != -1:
            raise OSError("no such device")
        return anonymous(descriptor, *args, **kwargs)

    monkeypatch.setattr(mmap, "mmap", refuse_files)
    assert_same_bits(logits(unweight.from_pretrained("bundle", exact=True)), logits(original))


def test_arguments_reach_transformers(make):
    make()
    model = unweight.from_pretrained(
        "bundle", attn_implementation="eager", dtype="auto", rms_norm_eps=0.5
    )
    assert (model.config._attn_implementation, model.config.rms_norm_eps) == ("eager", 0.5)
    assert unweight.from_pretrained("bundle", dtype=torch.float32).dtype == torch.float32


def test_a_model_that_is_not_bf16_stays_dense(make, caplog):
    original = make(dtype=torch.float32)
    assert_same_bits(logits(unweight.from_pretrained("bundle")), logits(original))
    assert "stays dense" in caplog.text


def test_saving_and_tying_again(make):
    original = make(tie_word_embeddings=True)
    model = unweight.from_pretrained("bundle")
    model.tie_weights()
    assert model.lm_head.packed and model.lm_head.weight is model.model.embed_tokens.weight
    model.save_pretrained("saved")
    saved = transformers.AutoModelForCausalLM.from_pretrained("saved")
    assert_same_bits(logits(saved), logits(original))


@pytest.mark.parametrize(
    ("name", "at"), [("unweight-00001.safetensors", 99_999), ("config.json", 9)]
)
def test_damage_is_refused_at_load(make, purpose, tmp_path, name, at):
    make("llama", "--for", purpose)
    flip_bit(tmp_path / "bundle" / name, at)
    with pytest.raises(unweight.UnweightError, match=f"bundle/{name}: "):
        unweight.from_pretrained("bundle")


def test_a_missing_weight_is_an_error_not_random_values(make, cli, tmp_path):
    make()
    config = tmp_path / "source" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 3}))
    cli("compress", "source", "-o", "bundle", "--force")
    with pytest.raises(unweight.UnweightError, match=r"has no model\.layers\.2\."):
        unweight.from_pretrained("bundle")


def test_generate_needs_a_config_and_a_tokenizer(make, cli):
    make()
    assert "bundle: has no tokenizer" in cli.error("generate", "bundle", "hello")
    cli("compress", "source/model.safetensors", "-o", "bare")
    assert "bare/config.json: is missing" in cli.error("generate", "bare", "hello")


@pytest.mark.usefixtures("fresh_compiler")
def test_a_whole_model_compiles_as_one_graph(make, resident):
    make()
    model = unweight.from_pretrained("bundle", resident)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(logits(compiled), logits(model), atol=0.01, rtol=0.01)
    assert_same_bits(logits(pickle.loads(pickle.dumps(model))), logits(model))


CODE = """
from transformers import LlamaConfig, LlamaForCausalLM
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_when_it_is_trusted(make, cli, tmp_path, monkeypatch):
    original, config = make(), tmp_path / "source" / "config.json"
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    changes = {"model_type": "own", "architectures": ["OwnModel"], "auto_map": classes}
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    (tmp_path / "source" / "own.py").write_text(CODE)
    cli("compress", "source", "-o", "bundle", "--force")
    monkeypatch.setattr(
        transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "code")
    )
    with pytest.raises(unweight.UnweightError, match="custom code"):
        unweight.from_pretrained("bundle")
    model = unweight.from_pretrained("bundle", exact=True, trust_remote_code=True)
    assert type(model).__name__ == "OwnModel"
    assert_same_bits(logits(model), logits(original))


def test_a_plain_model_is_compressed_with_no_dense_matrix(make, monkeypatch):
    original, sizes, read = make(shard="100KB"), [], FileTensor.read_bytes
    monkeypatch.setattr(FileTensor, "read_bytes", lambda t: sizes.append(t.size) or read(t))
    model = unweight.from_pretrained("source", exact=True)
    assert max(sizes) == 2 * SIZES["hidden_size"]
    assert model.get_memory_footprint() == unweight.from_pretrained("bundle").get_memory_footprint()
    assert_same_bits(logits(model), logits(original))


def test_a_plain_model_that_lacks_a_shard(make, tmp_path):
    make(shard="100KB")
    (shard,) = (tmp_path / "source").glob("model-00002-*")
    shard.unlink()
    with pytest.raises(unweight.UnweightError, match=f"source/{shard.name}: is missing"):
        unweight.from_pretrained("source")


@pytest.mark.parametrize("folder", ["source", "adapter"])
def test_an_adapter_is_applied_as_transformers_applies_it(make, cli, folder):
    base, config = make(), peft.LoraConfig(r=4, init_lora_weights=False, modules_to_save=["norm"])
    plain = logits(base)
    peft.get_peft_model(base, config).save_pretrained(folder)
    expected = logits(transformers.AutoModelForCausalLM.from_pretrained(folder))
    assert not torch.equal(expected, plain)
    cli("compress", folder, "-o", "bundle", "--force")
    for given in ("bundle", folder):
        assert_same_bits(logits(unweight.from_pretrained(given, exact=True)), expected)


def test_a_config_that_names_its_weights(make, cli, tmp_path):
    original, source = make(), tmp_path / "source"
    negated = {k: -v for k, v in original.state_dict().items()}
    safetensors.torch.save_file(negated, source / "other.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(
        json.dumps(config | {"transformers_weights": "other.safetensors"})
    )
    cli("compress", "source", "-o", "bundle", "--force")
    assert_same_bits(unweight.from_pretrained("bundle").lm_head.weight, negated["lm_head.weight"])


def test_parameters_are_counted_and_the_model_is_freed_at_once(make):
    original, model = make(), unweight.from_pretrained("bundle")
    logits(model)
    assert model.num_parameters() == original.num_parameters()
    assert copy.deepcopy(model).get_memory_footprint() == model.get_memory_footprint()
    payload = weakref.ref(model.model.layers[0].mlp.up_proj.packed.payloads[0])
    gc.collect()
    gc.disable()
    try:
        del model
        assert payload() is None
    finally:
        gc.enable()


def test_a_class_with_a_loader_of_its_own(make, monkeypatch, stock_loaders_restored):
    class Own(transformers.LlamaForCausalLM):
        @classmethod
        def from_pretrained(cls, folder, *args, **kwargs):
            model = super().from_pretrained(folder, *args, **kwargs)
            model.sides = [*getattr(model, "sides", ()), (Path(folder) / "config.json").exists()]
            return model

    original = make()
    monkeypatch.setattr(sys.modules["transformers"], "LlamaForCausalLM", Own)
    model, info = unweight.from_pretrained("bundle", exact=True, output_loading_info=True)
    assert type(model) is Own and model.sides == [True] and not info["missing_keys"]
    assert_same_bits(logits(model), logits(original))
    unweight.enable_auto_loading()
    for model in (Own.from_pretrained("bundle"), unweight.from_pretrained("bundle")):
        assert model.sides == [True] and model.lm_head.packed
