import copy
import pickle
from functools import partial

import accelerate
import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import unweight
from unweight.bundle.reader import Bundle
from unweight.torch.layers.experts import Experts

from samples import flip_bit
from tensors import ROUTINGS, assert_same_bits, dense_experts, expected_of_experts, normal

IDS = torch.tensor([[1, 50, 7, 99, 3], [9, 9, 4, 5, 77]])
COMMON = {
    "vocab_size": 200,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MODELS = {
    "granitemoe": {"num_local_experts": 8, "intermediate_size": 64},  # Stored as stacks.
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 64},  # Stored one by one.
    "qwen3_5_moe_text": {
        "num_experts": 8,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64,
        "head_dim": 32,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    # Transposed, with biases and a gate of its own, so it is compressed but not fused.
    "gpt_oss": {"num_local_experts": 8, "intermediate_size": 64, "head_dim": 32},
}


def make(cli, kind, purpose="inference"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **COMMON | MODELS[kind])
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained("source")
    cli("compress", "source", "--for", purpose, "-o", "bundle")
    return transformers.AutoModelForCausalLM.from_pretrained("source")


def experts_of(model):
    return [module for module in model.modules() if isinstance(module, Experts)]


@pytest.mark.parametrize("kind", MODELS)
@torch.no_grad()
def test_whole_models(cli, kind, purpose, resident):
    original = make(cli, kind, purpose)
    expected, exact = original(IDS).logits, unweight.from_pretrained("bundle", resident, exact=True)
    assert len(experts_of(exact)) == 2
    assert_same_bits(exact(IDS).logits, expected)
    options = {
        "max_new_tokens": 3,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    assert_same_bits(
        *(torch.stack(m.generate(IDS[:1], **options).logits) for m in (exact, original))
    )

    fused = unweight.from_pretrained("bundle", resident)
    assert (fused(IDS).logits - expected).norm() <= 0.03 * expected.norm()
    assert_same_bits(pickle.loads(pickle.dumps(fused))(IDS).logits, fused(IDS).logits)
    fused.save_pretrained("saved")
    assert_same_bits(type(original).from_pretrained("saved")(IDS).logits, expected)
    assert_same_bits(unweight.decompress_model(fused)(IDS).logits, expected)


@pytest.mark.parametrize("kind", list(MODELS)[:3])
@torch.no_grad()
def test_no_expert_is_ever_dense(cli, kind, purpose, monkeypatch):
    make(cli, kind, purpose)
    read_blob, read_dense = Bundle.read_blob, []
    monkeypatch.setattr(Bundle, "read_blob", lambda *a: read_dense.append(a[2]) or read_blob(*a))
    monkeypatch.delattr("unweight.torch.backends.cpu.decode_rows")
    assert unweight.from_pretrained("bundle")(IDS).logits.isfinite().all()
    assert not [name for name in read_dense if "experts" in name or "put_linear" in name]


@pytest.mark.parametrize("kind", list(MODELS)[:2])
@pytest.mark.parametrize("exact", [False, True])
@torch.no_grad()
def test_an_expert_is_checked_when_it_is_first_routed_to(cli, tmp_path, kind, exact):
    make(cli, kind)
    container = tmp_path / "bundle" / "unweight-00001.safetensors"
    stored = experts_of(unweight.from_pretrained("bundle"))[0].down_proj.packed.payloads[5]
    flip_bit(container, container.read_bytes().index(stored.numpy().tobytes()) + 999)
    experts = experts_of(unweight.from_pretrained("bundle", exact=exact))[0]
    x, weights = normal(1, 128), normal(1, 2)
    experts(x, torch.tensor([[4, 6]]), weights)
    assert set(experts.down_proj.packed.unchecked) == {0, 1, 2, 3, 5, 7}
    uses = [
        lambda: experts(x, torch.tensor([[0, 5]]), weights),
        lambda: pickle.dumps(experts),
        lambda: copy.deepcopy(experts)(x, torch.tensor([[0, 5]]), weights),
        lambda: experts.down_proj.sum(),
    ]
    for use in 2 * uses:
        with pytest.raises(unweight.UnweightError, match="fails its checksum"):
            use()


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@torch.no_grad()
def test_routes(isa, resident, routing, dtype):
    dense, chosen = dense_experts(6, 200, 70), ROUTINGS[routing]
    x, weights = normal(len(chosen), 200).to(dtype), normal(*chosen.shape)
    actual = unweight.compress_model(copy.deepcopy(dense), resident)(x, chosen, weights)
    tolerance = {torch.bfloat16: 4e-3, torch.float32: 2e-5}[dtype]
    between = dtype if isa == "avx512_bf16" else torch.float64  # Its dot product takes BF16.
    expected = expected_of_experts(dense, x, chosen, weights, between)
    torch.testing.assert_close(actual.double(), expected, atol=1e-5, rtol=tolerance)


@torch.no_grad()
def test_more_routes_than_one_chunk():
    dense, chosen = dense_experts(6, 64, 16), torch.arange(3 * 1500).view(-1, 3) % 5
    x, weights = normal(1500, 64).float(), normal(1500, 3)
    actual = unweight.compress_model(copy.deepcopy(dense))(x, chosen, weights)
    torch.testing.assert_close(actual, expected_of_experts(dense, x, chosen, weights).float())


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def doubled(module, *names):
    for name in names:
        parametrize.register_parametrization(module, name, Doubled())
    return module


def doubled_for_good(module):
    return parametrize.remove_parametrizations(doubled(module, "down_proj"), "down_proj")


def doubled_and_compressed_again(module):
    is_compressed = isinstance(module, Experts)
    doubled(unweight.decompress_model(module), "down_proj")
    if is_compressed:
        unweight.compress_model(module, exact=True)
    return parametrize.remove_parametrizations(module, "down_proj")


def with_lora(module):
    torch.manual_seed(0)
    names = ["0.gate_up_proj", "0.down_proj"]
    config = peft.LoraConfig(target_modules=[], target_parameters=names, init_lora_weights=False)
    return peft.get_peft_model(nn.Sequential(module), config).base_model.model


def with_others(module):
    weights = {"down_proj": -module.down_proj}
    return lambda *inputs: torch.func.functional_call(module, weights, inputs)


def with_hook(module):
    module.register_forward_pre_hook(lambda _, inputs: (2 * inputs[0], *inputs[1:]))
    return module


WRAPPERS = {
    "parametrized": lambda m: doubled(m, "down_proj"),
    "all parametrized": lambda m: doubled(m, "down_proj", "gate_up_proj", "down_proj"),
    "parametrized and moved": lambda m: copy.deepcopy(doubled(m, "down_proj").to("cpu")),
    "parametrized and restored": lambda m: unweight.decompress_model(doubled(m, "down_proj")),
    "parametrized for good": doubled_for_good,
    "parametrized first": doubled_and_compressed_again,
    "weight norm": lambda m: parametrizations.weight_norm(m, "gate_up_proj"),
    "pruned": lambda m: prune.l1_unstructured(m, "gate_up_proj", 0.5),
    "pruned for good": lambda m: prune.remove(
        prune.l1_unstructured(m, "down_proj", 9), "down_proj"
    ),
    "LoRA": lambda m: with_lora(m)[0],
    "functional_call": with_others,
    "hooked": with_hook,
    "checkpoint": lambda m: partial(torch.utils.checkpoint.checkpoint, m, use_reentrant=False),
    "offloaded": lambda m: accelerate.cpu_offload(m, torch.device("cpu")),
    "grad": lambda m: torch.func.grad(lambda *inputs: m(*inputs).square().sum()),
    "jvp": lambda m: lambda x, *rest: torch.func.jvp(lambda x: m(x, *rest), (x,), (x,))[1],
    "vmap": lambda m: lambda x, *rest: torch.vmap(lambda x: m(x, *rest))(x[None]),
    "autocast": lambda m: torch.autocast("cpu", torch.bfloat16)(m.forward),
    "traced": lambda m: lambda *inputs: torch.jit.trace(m, inputs)(*inputs),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("exact", [False, True])
def test_wrappers(wrap, exact):
    dense, chosen = dense_experts(6, 64, 32).requires_grad_(False), ROUTINGS["some empty"]
    ours = unweight.compress_model(copy.deepcopy(dense), exact=exact)
    inputs = normal(len(chosen), 64), chosen, normal(*chosen.shape)
    ours(*inputs)
    actual, expected = (wrap(module)(*inputs).detach() for module in (ours, dense))
    assert (actual - expected).norm() <= (0 if exact else 0.02) * expected.norm()


def test_lora_trains_on_experts_that_stay_compressed():
    dense, chosen, grads = dense_experts(6, 64, 32), ROUTINGS["some empty"], []
    ours = unweight.compress_model(copy.deepcopy(dense))
    for model in map(with_lora, (ours, dense)):
        model[0](normal(len(chosen), 64), chosen, normal(*chosen.shape)).square().sum().backward()
        grads.append([p.grad for p in model.parameters() if p.requires_grad])
    assert len(grads[0]) == 4 and ours.fusable()
    for actual, expected in zip(*grads, strict=True):
        assert_same_bits(actual, expected)


def test_gradients_and_state_dicts():
    dense, other = dense_experts(6, 64, 32), dense_experts(6, 64, 32, seed=1)
    compressed, chosen, grads = unweight.compress_model(other), ROUTINGS["some empty"], []
    compressed.load_state_dict(dense.state_dict())
    for module in (dense, compressed):
        x, weights = (
            normal(len(chosen), 64).requires_grad_(),
            normal(*chosen.shape).requires_grad_(),
        )
        grads.append(torch.autograd.grad(module(x, chosen, weights).square().sum(), (x, weights)))
    for theirs, ours in zip(*grads, strict=True):
        assert_same_bits(ours, theirs)
    with torch.no_grad():
        for module in (dense, compressed):
            module.down_proj[1].zero_()
        assert_same_bits(compressed(x, chosen, weights), dense(x, chosen, weights))
