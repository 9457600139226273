"""A compressed model that Unweight 0.2 pickled names these, so they stay where they were."""

import importlib

import pytest

NAMES = [
    "integrations.footprint.Footprint",
    "integrations.transformers.native.NativeDecoder",
    "torch.fusion.prefetch_hooks.Prefetcher",
    "torch.fusion.swiglu.SwiGlu",
    "torch.layers.class_swap._blank",
    "torch.layers.embedding.Embedding",
    "torch.layers.experts.Experts",
    "torch.layers.linear.Linear",
    "torch.weight.packed.from_fields",
    "torch.weight.parameter._parameter",
    "torch.weight.store.Store",
    "plans.Choice",
]


@pytest.mark.parametrize("path", NAMES)
def test_the_name_is_found(path):
    module, _, name = path.rpartition(".")
    assert getattr(importlib.import_module(f"unweight.{module}"), name).__name__ == name
