"""Hooks that let a GPU decode a model's Huffman-resident layers ahead of their use."""

from typing import Any

import torch
from torch import nn

from unweight.plans import layer_of
from unweight.torch.backends import prefetch
from unweight.torch.layers.linear import Linear
from unweight.torch.weight.parameter import packed_of


class Prefetcher:
    """Starts and ends the prefetching, as hooks on the module that runs the layers."""

    def __init__(self, layers: list[list[Linear]]) -> None:
        self.layers = layers

    def before(self, module: nn.Module, args: Any) -> None:
        if not torch.compiler.is_compiling():
            prefetch.begin(self._describe)

    def after(self, module: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling():
            prefetch.end()

    def _describe(self, tokens: int) -> list[list[prefetch.Member]]:
        return [
            [
                prefetch.Member(packed, linear.choice_for(tokens))
                for linear in layer
                if (packed := packed_of(linear._parameters.get("weight")))
            ]
            for layer in self.layers
        ]


def _find_layers(model: nn.Module) -> dict[nn.Module, list[list[Linear]]]:
    """Each module that runs a numbered sequence of layers, and those layers' matrices."""
    found: dict[nn.Module, dict[str, list[Linear]]] = {}
    for name, module in model.named_modules():
        if isinstance(module, Linear) and (layer := layer_of(name)) != name:
            path = layer.rpartition(".")[0]
            while path and isinstance(model.get_submodule(path), nn.ModuleList | nn.ModuleDict):
                path = path.rpartition(".")[0]
            found.setdefault(model.get_submodule(path), {}).setdefault(layer, []).append(module)
    return {owner: list(layers.values()) for owner, layers in found.items()}


def update_prefetch_hooks(model: nn.Module) -> None:
    """Bring the hooks up to date: only a sequence with a Huffman-resident layer has them."""
    for module in model.modules():
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key, hook in list(hooks.items()):
                if isinstance(getattr(hook, "__self__", None), Prefetcher):
                    del hooks[key]
                    module._forward_hooks_always_called.pop(key, None)
    for owner, layers in _find_layers(model).items():
        weights = (packed_of(m._parameters.get("weight")) for layer in layers for m in layer)
        if any(packed and packed.form.needs_decoding for packed in weights):
            prefetcher = Prefetcher(layers)
            owner.register_forward_pre_hook(prefetcher.before)
            owner.register_forward_hook(prefetcher.after, always_call=True)
