"""The native decoder against transformers' own layers in FP32."""

import copy

import pytest
import torch
import transformers

import unweight
from unweight import _native
from unweight.plans import Choice
from unweight.torch.backends import cpu
from unweight.torch.decoder import FAMILIES, Decoder

from samples import flip_bit

SIZES = {
    "vocab_size": 200,
    "hidden_size": 96,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "sliding_window": None,
}
GRANITE = {"attention_multiplier": 0.4, "residual_multiplier": 0.5, "embedding_multiplier": 3.0}
EXTRAS = {
    "llama": {"attention_bias": True},
    "granite": GRANITE,
    "granitemoe": GRANITE | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 3},
    "qwen3_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 40,
        "mlp_only_layers": [0],
        "norm_topk_prob": False,
    },
}
IDS = torch.randint(3, 200, (3, 45), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def calls(monkeypatch):
    made, decoder = [], _native.decoder
    monkeypatch.setattr(_native, "decoder", lambda *a: made.append(1) or decoder(*a))
    return made


def make(kind="llama", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | EXTRAS.get(kind, {}) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:  # Norms and biases start too plain to show a mistake.
            parameter.add_(0.3 * torch.randn_like(parameter))
    return model


def pair(kind="llama", resident="palette", **changes):
    model = make(kind, **changes)
    return unweight.compress_model(copy.deepcopy(model), resident), model.float()


def assert_near(actual, expected, share=1.0):
    """A near tie between experts may go either way, so `share` lets a few tokens off."""
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert (errors < 0.02).float().mean() >= share


def cached(output):
    return {k: v for k, v in output.items() if isinstance(v, transformers.Cache)}


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_prompt_and_then_tokens(isa, resident, kind, calls):
    fused, dense = pair(kind, resident)
    outputs, cache = [], {}
    for ids in IDS.split([37, 1, 1, 5, 1], dim=1):
        outputs.append(fused(ids, use_cache=True, **cache))
        cache = cached(outputs[-1])
    assert len(calls) == 5
    logits = torch.cat([output.logits for output in outputs], 1)
    assert_near(logits, dense(IDS).logits, 0.9 if "moe" in kind or kind == "mixtral" else 1)


def test_padding_and_no_cache(isa, calls):
    (fused, dense), mask = pair(), torch.ones_like(IDS)
    mask[0, :20] = mask[2, :1] = 0
    options = {
        "attention_mask": mask,
        "position_ids": (mask.cumsum(1) - 1).clamp(0),
        "use_cache": False,
    }
    actual = fused(IDS, **options).logits
    assert calls and actual.isfinite().all()
    assert_near(actual[mask.bool()], dense(IDS, **options).logits[mask.bool()])


def test_a_cache_that_is_copied_cropped_reordered_and_outgrown():
    fused, dense = pair()
    expected = dense(IDS).logits
    ((name, cache),) = cached(fused(IDS[:, :10], use_cache=True)).items()

    def step(cache, ids):
        return fused(ids, **{name: cache}).logits

    shallow, deep = copy.copy(cache), copy.deepcopy(cache)
    shallow.layers = [copy.copy(layer) for layer in cache.layers]
    step(cache, IDS[:, 10:12])
    step(shallow, IDS[:, 30:33])  # It must not write over what the original has added.
    assert_near(step(cache, IDS[:, 12:13]), expected[:, 12:13])
    assert_near(step(deep, IDS[:, 10:11]), expected[:, 10:11])
    cache.crop(-5)
    cache.reorder_cache(torch.tensor([2, 0, 0]))
    assert_near(step(cache, IDS[[2, 0, 0], 8:9]), expected[[2, 0, 0], 8:9])
    with fused.model.layers[0].register_forward_hook(lambda *_: None):  # transformers appends too.
        step(deep, IDS[:, 11:12])
    longer = IDS.repeat(1, 4)
    step(deep, longer[:, 12:13])
    assert_near(step(deep, longer[:, 13:]), dense(longer).logits[:, 13:])


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"cache_implementation": "static"}])
def test_generate(options):
    fused, dense = pair()
    settings = options | {
        "max_new_tokens": 4,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    ours, theirs = (model.generate(IDS[:1, :9], **settings) for model in (fused, dense))
    assert_near(torch.stack(ours.logits[:2]), torch.stack(theirs.logits[:2]))


def double(module, args, output):
    return 2 * output


CHANGES = {
    "hook": lambda m: m.model.layers[1].self_attn.o_proj.register_forward_hook(double),
    "hook on a norm": lambda m: m.model.layers[0].input_layernorm.register_forward_hook(double),
    "replaced module": lambda m: setattr(m.model.layers[1], "mlp", torch.nn.Tanh()),
    "dropped layer": lambda m: m.model.layers.pop(1),
    "other layers": lambda m: setattr(m.model, "layers", torch.nn.ModuleList([m.model.layers[0]])),
    "eager attention": lambda m: m.set_attn_implementation("eager"),
    "training": lambda m: m.train(),
    "FP32": lambda m: m.float(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_it_steps_aside_for_whatever_it_would_bypass(change, calls):
    fused, dense = pair()
    for model in (fused, dense):
        CHANGES[change](model)
    errors = fused(IDS, use_cache=False).logits - (expected := dense(IDS, use_cache=False).logits)
    assert errors.norm() < 0.03 * expected.norm() and not calls


def test_with_amx_torch_takes_the_prompt_and_we_take_the_tokens(calls, monkeypatch):
    monkeypatch.setattr(cpu, "HAS_AMX", True)
    fused, dense = pair()
    cache = cached(fused(IDS[:, :-1], use_cache=True))
    assert not calls
    assert_near(fused(IDS[:, -1:], **cache).logits, dense(IDS).logits[:, -1:])
    assert calls


def test_hidden_states_are_still_recorded(calls):
    ours, theirs = (model(IDS, output_hidden_states=True).hidden_states for model in pair())
    assert len(ours) == len(theirs) == 3 and not calls


def test_a_sliding_window_is_kept(calls):
    fused, dense = pair("mistral", sliding_window=8)
    for use_cache in (False, True):
        errors = fused(IDS, use_cache=use_cache).logits - (expected := dense(IDS).logits)
        assert errors.norm() < 0.03 * expected.norm()


def test_exact_and_plans(calls):
    assert isinstance((exact := unweight.compress_model(make(), exact=True)).model, Decoder)
    assert torch.equal(exact(IDS).logits, make()(IDS).logits) and not calls
    fused, dense = pair()
    fused.model.layers[0].mlp.gate_proj.choices = ((IDS.numel(), Choice("direct", "registers")),)
    assert_near(fused(IDS).logits, dense(IDS).logits)
    assert calls


def test_a_damaged_expert_is_refused(cli, tmp_path, calls):
    make("granitemoe").save_pretrained("source")
    cli("compress", "source", "--for", "inference", "-o", "bundle")
    experts = unweight.from_pretrained("bundle").model.layers[1].block_sparse_moe.experts
    container = tmp_path / "bundle" / "unweight-00001.safetensors"
    flip_bit(
        container,
        container.read_bytes().index(experts.packed_down_proj.payload.numpy().tobytes()) + 99,
    )
    model = unweight.from_pretrained("bundle")
    with pytest.raises(unweight.UnweightError, match="fails its checksum"):
        model(IDS)
    assert calls
