"""Each change is made to a dense model and a compressed one alike, and they must still agree."""

import copy
import io
import pickle
from contextlib import ExitStack
from unittest import mock

import accelerate
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.utils import parametrize, prune
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama as llama

import unweight
from unweight.integrations.transformers.decoder.lending import cache_argument
from unweight.torch.weight.parameter import packed_of

from tensors import normal
from tiny_models import tiny_model

IDS = torch.randint(3, 200, (1, 12), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def original():
    model = tiny_model("llama", num_hidden_layers=2, initializer_range=0.1)
    return model.requires_grad_(False)


@torch.no_grad()
def logits(model):
    """Of a prompt, and of one more token through the cache."""
    torch.manual_seed(0)
    prompt = model(IDS[:, :-1], use_cache=True)
    step = model(IDS[:, -1:], **{cache_argument(model): prompt.past_key_values})
    return torch.cat([prompt.logits, step.logits], 1).float()[..., :256]


def distance(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def layer(model, number=0):
    return model.model.layers[number]


def on(path, action):
    """A change that is made to one module of the first layer."""
    return lambda model, stack: action(layer(model).get_submodule(path))


def setting(path, name, value):
    return on(path, lambda module: setattr(module, name, value))


def patch(owner, name, make):
    def change(model, stack):
        stack.enter_context(mock.patch.object(owner, name, make(getattr(owner, name))))

    return change


def scaled(factor):
    return lambda stock: lambda *args, **kwargs: stock(*args, **kwargs) * factor


def other_attention(model, stack):
    stock = ALL_ATTENTION_FUNCTIONS["sdpa"]
    transformers.AttentionInterface.register(
        "sdpa", lambda module, query, *args, **kwargs: stock(module, -query, *args, **kwargs)
    )
    stack.callback(transformers.AttentionInterface.register, "sdpa", stock)


def global_hook(model, stack):
    def halve(module, args, output):
        return output / 2 if isinstance(module, llama.LlamaMLP) else None

    stack.enter_context(nn.modules.module.register_module_forward_hook(halve))


class Negated(nn.Module):
    def forward(self, weight):
        return -weight


class Halved(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return (
            func(*args, **kwargs or {}) * 0.5 if func is F.linear else func(*args, **kwargs or {})
        )


def adapted(kind=peft.LoraConfig, then=lambda model: model, **options):
    def change(model, stack):
        torch.manual_seed(0)
        config = kind(**{"target_modules": ["v_proj", "down_proj"]} | options)
        model = peft.get_peft_model(model, config).eval()
        for name, parameter in model.named_parameters():
            if "lora_B" in name or "ia3" in name:
                parameter.data += 0.3 * normal(*parameter.shape)
        return then(model)

    return change


def dropout(model, stack):
    layer(model).self_attn.attention_dropout = 0.9
    return model.train()


def tied(model, stack):
    layer(model).mlp.up_proj.weight = layer(model, 1).mlp.gate_proj.weight


def resized(model, stack):
    torch.manual_seed(0)
    model.resize_token_embeddings(300, mean_resizing=False)
    assert model(torch.tensor([[299]])).logits.shape[-1] == 300


def saved_and_loaded(model, stack):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def reloaded(assign):
    def change(model, stack):
        state = {k: -v if "o_proj" in k else v for k, v in model.state_dict().items()}
        model.load_state_dict(state, assign=assign)

    return change


# These change the dense model's output.
CHANGES = {
    "forward hook": on("mlp", lambda m: m.register_forward_hook(lambda _, args, y: -y)),
    "pre-hook": on("mlp.up_proj", lambda m: m.register_forward_pre_hook(lambda _, a: -a[0])),
    "hook on an activation": on("mlp.act_fn", lambda m: m.register_forward_hook(lambda *a: -a[2])),
    "global hook": global_hook,
    "own forward": setting("self_attn.o_proj", "forward", lambda x: x),
    "patched norm": patch(llama.LlamaRMSNorm, "forward", scaled(0.5)),
    "patched MLP": patch(llama.LlamaMLP, "forward", scaled(-1)),
    "patched layer": patch(llama.LlamaDecoderLayer, "forward", lambda _: lambda s, x, **k: x),
    "patched rotation": patch(llama, "rotate_half", scaled(-1)),
    "patched Linear": patch(nn.Linear, "forward", scaled(0.5)),
    "patched F.linear": patch(F, "linear", scaled(0.5)),
    "patched F.silu": patch(F, "silu", lambda _: torch.tanh),
    "patched F.embedding": patch(F, "embedding", scaled(-1)),
    "patched sdpa": patch(F, "scaled_dot_product_attention", scaled(-1)),
    "registered attention": other_attention,
    "torch function mode": lambda model, stack: stack.enter_context(Halved()) and None,
    "not causal": setting("self_attn", "is_causal", False),
    "scaling": setting("self_attn", "scaling", 1e-3),
    "epsilon": setting("input_layernorm", "variance_epsilon", 1.0),
    "activation": setting("mlp", "act_fn", nn.Tanh()),
    "bias": setting("mlp.down_proj", "bias", nn.Parameter(4 * normal(128), False)),
    "dropout": dropout,
    "frequencies": lambda model, stack: model.model.rotary_emb.inv_freq.mul_(7).sum() and None,
    "fewer layers": lambda model, stack: setattr(model.config, "num_hidden_layers", 1),
    "removed layer": lambda model, stack: model.model.layers.__delitem__(1),
    "replaced norm": setting("", "post_attention_layernorm", nn.Identity()),
    "norm in place": on("input_layernorm", lambda m: m.weight.mul_(-1)),
    "norm's data": on("input_layernorm", lambda m: setattr(m.weight, "data", -m.weight.data)),
    "weight in place": on("mlp.down_proj", lambda m: m.weight[:64].mul_(-1)),
    "weight's data": on("self_attn.v_proj", lambda m: setattr(m.weight, "data", -m.weight.data)),
    "copied into": on("self_attn.v_proj", lambda m: m.weight.data.copy_(-m.weight)),
    "pruned": on("mlp.gate_proj", lambda m: prune.l1_unstructured(m, "weight", 0.9)),
    "parametrized": on(
        "mlp.up_proj", lambda m: parametrize.register_parametrization(m, "weight", Negated())
    ),
    "tied": tied,
    "state dict": reloaded(assign=False),
    "assigned state dict": reloaded(assign=True),
    "LoRA": adapted(),
    "merged LoRA": adapted(then=lambda model: model.merge_and_unload()),
    "DoRA": adapted(use_dora=True),
    "PiSSA": adapted(init_lora_weights="pissa"),
    "LoRA on embeddings": adapted(target_modules=["embed_tokens", "lm_head"]),
    "IA3": adapted(peft.IA3Config, feedforward_modules=["down_proj"]),
}
# These leave it much as it was. Each has the path that the compressed model must then take.
HARMLESS = {
    "deep copy": (lambda model, stack: copy.deepcopy(model), "native"),
    "pickle": (lambda model, stack: pickle.loads(pickle.dumps(model)), "native"),
    "torch.save": (saved_and_loaded, "native"),
    "there and back": (lambda model, stack: model.to("cpu:0").float().bfloat16(), "native"),
    "shared memory": (lambda model, stack: model.share_memory(), "native"),
    "more tokens": (resized, "native"),
    "hidden states": (
        lambda model, stack: model(IDS, output_hidden_states=True) and None,
        "native",
    ),
    "removed hook": (on("mlp", lambda m: m.register_forward_hook(print).remove()), "native"),
    "trained and not": (lambda model, stack: model.train().eval(), "native"),
    "unloaded LoRA": (adapted(then=lambda model: model.unload()), "native"),
    "FP32": (lambda model, stack: model.float(), "layers"),
    "FP16": (lambda model, stack: model.half(), "layers"),
    "autocast": (
        lambda model, stack: stack.enter_context(torch.autocast("cpu")) and None,
        "layers",
    ),
    "eager attention": (lambda model, stack: model.set_attn_implementation("eager"), None),
    "offloaded": (
        lambda model, stack: accelerate.cpu_offload(model, torch.device("cpu")),
        "layers",
    ),
}


def changed(model, change):
    """The logits after the change, and what explains them."""
    with ExitStack() as stack:
        result = change(model, stack)
        model = result if hasattr(result, "generate") else model
        return logits(model), model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_has_its_effect(original, change):
    ours = unweight.compress_model(copy.deepcopy(original))
    before = logits(ours)
    assert unweight.explain(ours).path == "native"
    expected, _ = changed(copy.deepcopy(original), change)
    actual, ours = changed(ours, change)
    assert distance(actual, expected) < 0.04 < 0.1 < distance(before, expected)
    report = unweight.explain(ours)
    assert (report.path == "layers") == bool(report.reason)


@pytest.mark.parametrize("name", [name for name in CHANGES if "patched" in name])
def test_a_patch_may_come_first_and_may_be_undone(original, name):
    with ExitStack() as stack:
        CHANGES[name](original, stack)
        ours = unweight.compress_model(copy.deepcopy(original))
        assert distance(logits(ours), logits(original)) < 0.04
    assert distance(logits(ours), logits(original)) < 0.04
    assert unweight.explain(ours).path == "native"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("change", "path"), HARMLESS.values(), ids=HARMLESS)
def test_a_harmless_change_keeps_it_compressed(original, change, path):
    ours = unweight.compress_model(copy.deepcopy(original))
    logits(ours)
    actual, ours = changed(ours, change)
    assert distance(actual, changed(copy.deepcopy(original), change)[0]) < 0.04
    assert path in (None, unweight.explain(ours).path), unweight.explain(ours).reason
    weight = layer(ours).mlp.down_proj.weight
    assert weight.is_meta or packed_of(weight)


def test_explain(original):
    model = unweight.compress_model(copy.deepcopy(original), "huffman")
    model.lm_head.requires_grad_()

    def my_probe(*args):
        pass

    with layer(model, 1).mlp.register_forward_hook(my_probe):
        logits(model)
    report = unweight.explain(model)
    assert report.path == "layers" and "layers.1.mlp" in report.reason
    rows = {line.split()[0]: line for line in str(report).splitlines()}
    assert rows["model.layers.*.mlp.up_proj.weight"].split()[1:3] == ["huffman", "2"]
    assert "dense" in rows["lm_head.weight"] and "made trainable" in rows["lm_head.weight"]
    assert f"{model.get_memory_footprint(return_buffers=False):,}" in rows["all"]
    assert "my_probe" in rows["Last"]
    logits(model)
    assert (unweight.explain(model).path, unweight.explain(model).reason) == ("native", None)
    assert unweight.explain(nn.Linear(2, 2)).path == "layers"


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.slow
def test_it_compiles_with_inductor(original):
    ours = unweight.compress_model(copy.deepcopy(original))
    with torch.no_grad():
        actual = torch.compile(ours, fullgraph=True)(IDS, use_cache=False).logits
    assert distance(actual.float(), logits(original)) < 0.04
    assert layer(ours).mlp.down_proj.packed
