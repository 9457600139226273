"""Tiny random chat models, whose tokens are bytes."""

import contextlib

import tokenizers
import torch
import transformers

END = 256
# As Qwen's does, it opens an answer with text that it leaves out of the history.
TEMPLATE = (
    "{% for m in messages %}"
    "{% if m.content == 'forbidden' %}{{ raise_exception('not that word') }}{% endif %}"
    "{{ m.role }}: {{ m.content }}<end>{% endfor %}assistant: <think>"
)
_SIZES = {
    "vocab_size": END + 1,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": END,
    "tie_word_embeddings": False,
}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "head_dim": 32,
}
_EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
_WINDOW = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
_TOWER = {"hidden_size": 16, "intermediate_size": 16}
FAMILIES = {
    "llama": {},
    "gpt2": {},
    "mistral": {"sliding_window": 12},
    "gemma3_text": _WINDOW | {"head_dim": 16},
    "phi3": {
        "original_max_position_embeddings": 48,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 1e4,
            "short_factor": [1.0] * 8,
            "long_factor": [7.0] * 8,
        },
    },
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET | _EXPERTS,
    "qwen3_next": _DELTA_NET | _EXPERTS,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"],
        "mamba_n_heads": 8,
        "mamba_d_head": 16,
        "mamba_d_state": 8,
        "mamba_chunk_size": 8,
        "num_local_experts": 2,
        "shared_intermediate_size": 64,
    },
}
# Models that also see images: the text model in each, and its vision tower.
WRAPPERS = {
    "gemma3": ("gemma3_text", _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 1}),
    "qwen3_5": ("qwen3_5_text", _TOWER | {"depth": 1, "num_heads": 1, "out_hidden_size": 64}),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        _TOWER | {"depth": 1, "num_heads": 1, "out_hidden_size": 64},
    ),
}


def tiny_model(family="llama", **changes):
    """In FP32, with no token that ends an answer."""
    torch.manual_seed(0)
    if family in WRAPPERS:
        text, tower = WRAPPERS[family]
        config = transformers.AutoConfig.for_model(
            family,
            text_config=_SIZES | FAMILIES[text],
            vision_config=tower,
            tie_word_embeddings=False,
        )
        return transformers.AutoModelForImageTextToText.from_config(config).eval()
    settings = _SIZES | FAMILIES.get(family, {}) | changes
    config = transformers.AutoConfig.for_model(family, **settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def tiny_tokenizer(template=TEMPLATE, special=(), **options):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<end>", *special])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", chat_template=template, **options
    )


def reciter(tokenizer, answer, **changes):
    """A Llama that says `answer`, in which no token may repeat, after a prompt that ends in ":"."""
    chain, width = tokenizer.encode(":" + answer), 320
    assert len(set(chain)) == len(chain)
    model = tiny_model(vocab_size=width, hidden_size=width, num_hidden_layers=1, **changes)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight")):
                weight.zero_()
        model.get_input_embeddings().weight.copy_(torch.eye(width))
        model.lm_head.weight[chain[1:], chain[:-1]] = 1
    return model.bfloat16()


def save_reasoner(folder):
    """A model that reasons "plan" and answers "YES", and whose template shows past reasoning."""
    transformers.logging.disable_progress_bar()
    template = "{% for m in messages %}{{ m.reasoning_content }}/{{ m.content }};{% endfor %}:"
    tokenizer = tiny_tokenizer(template, ["<think>", "</think>"])
    reciter(tokenizer, "<think>plan</think>YES<end>").save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_chat_model(folder, template=TEMPLATE, **changes):
    """A Llama that writes only the letters a to z, so that its answers survive being retyped."""
    transformers.logging.disable_progress_bar()
    model, tokenizer = tiny_model(**changes).bfloat16(), tiny_tokenizer(template)
    letters = tokenizer.encode("abcdefghijklmnopqrstuvwxyz")
    model.generation_config.suppress_tokens = sorted(set(range(END + 1)) - set(letters))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def random_tokens(count, seed=0):
    return torch.randint(END, [count], generator=torch.Generator().manual_seed(seed)).tolist()


@contextlib.contextmanager
def watching(model, then=lambda: None):
    """Yields a list that gains the number of tokens of each forward pass, before `then` runs."""
    lengths = []

    def note(module, args, kwargs):
        lengths.append(kwargs["input_ids"].shape[1])
        then()

    with model.register_forward_pre_hook(note, with_kwargs=True):
        yield lengths
