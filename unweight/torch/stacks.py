"""Finds a model's stacks of layers, so that hard ones can be decoded ahead of their use."""

from typing import Any

import torch
from torch import nn

from unweight.plans import layer_of
from unweight.torch.backends import lookahead
from unweight.torch.modules import Linear


class Stack:
    """Its methods are hooks on the module whose forward pass runs the layers."""

    def __init__(self, layers: list[list[Linear]]) -> None:
        self.layers = layers

    def before(self, module: nn.Module, args: Any) -> None:
        if not torch.compiler.is_compiling():
            lookahead.begin(self._describe)

    def after(self, module: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling():
            lookahead.end()

    def _describe(self, tokens: int) -> list[list[lookahead.Member]]:
        def member(linear: Linear) -> lookahead.Member:
            packed, choice = linear.packed, linear.choice_for(tokens)
            is_huffman = packed.resident == "huffman"
            return lookahead.Member(packed.payload, packed.rows, packed.columns, is_huffman, choice)

        return [[member(linear) for linear in layer] for layer in self.layers]


def find_stacks(model: nn.Module) -> dict[nn.Module, list[list[Linear]]]:
    """Each module that runs a numbered sequence of layers, and those layers' matrices."""
    stacks: dict[nn.Module, dict[str, list[Linear]]] = {}
    for name, module in model.named_modules():
        if isinstance(module, Linear) and (layer := layer_of(name)) != name:
            path = layer.rpartition(".")[0]
            while path and isinstance(model.get_submodule(path), nn.ModuleList | nn.ModuleDict):
                path = path.rpartition(".")[0]
            stacks.setdefault(model.get_submodule(path), {}).setdefault(layer, []).append(module)
    return {owner: list(layers.values()) for owner, layers in stacks.items()}


def hook_stacks(model: nn.Module) -> None:
    """Bring the hooks up to date: only a stack with a hard layer has them."""
    for module in model.modules():
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key, hook in list(hooks.items()):
                if isinstance(getattr(hook, "__self__", None), Stack):
                    del hooks[key]
                    module._forward_hooks_always_called.pop(key, None)
    for owner, layers in find_stacks(model).items():
        if any(linear.packed.resident == "huffman" for layer in layers for linear in layer):
            stack = Stack(layers)
            owner.register_forward_pre_hook(stack.before)
            owner.register_forward_hook(stack.after, always_call=True)
