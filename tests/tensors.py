"""Helpers for the tests that use torch."""

import torch
from torch import nn


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


def dense_linear(bits, bias=False):
    layer = nn.Linear(1, 1, bias=False)
    layer.out_features, layer.in_features = bits.shape
    weight = torch.from_numpy(bits.copy()).view(torch.bfloat16)
    layer.weight = nn.Parameter(weight)
    if bias:
        layer.bias = nn.Parameter(normal(len(bits)))
    return layer


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    integers = {2: torch.int16, 4: torch.int32, 8: torch.int64}[expected.element_size()]
    assert torch.equal(actual.detach().view(integers), expected.detach().view(integers))


def save_llama(folder, **changes):
    """A tiny random one."""
    import transformers

    sizes = {
        "vocab_size": 151,
        "hidden_size": 64,
        "intermediate_size": 140,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
    }
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | changes))
    model.bfloat16().save_pretrained(folder)
