"""A Linear that multiplies straight from its compressed weight."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unweight.errors import UnweightError
from unweight.plans import AUTO, FULL_DECODE, Choice, check_resident, covers
from unweight.torch import backends
from unweight.torch.guard.calls import linear_obstacle
from unweight.torch.internals import copy_call_hooks, is_autocast_enabled, is_recorded, is_scripting
from unweight.torch.layers.compressed import CompressedLayer
from unweight.torch.packed import PackedWeight
from unweight.torch.weight import ops
from unweight.torch.weight.frozen import Freeze, is_meant_to_train, watch_training
from unweight.torch.weight.lazy import is_foreign
from unweight.torch.weight.parameter import CompressedParameter, keep_trainable
from unweight.torch.weight.sharing import watch_sharing

_PLAIN_BIASES = (nn.Parameter, Tensor)


class Linear(CompressedLayer, nn.Linear):
    """An `nn.Linear` whose BF16 weight stays compressed. Make one with `Linear.from_linear`.

    Calling the class, as code that resizes a layer does, makes one whose weight is dense.
    """

    _plain_class = nn.Linear
    _overrides = False
    __jit_unused_properties__ = ("packed",)
    exact = False
    choices: tuple[tuple[int, Choice], ...] = ()  # From a plan, by ascending batch size.

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, resident: str = "palette", exact: bool = False
    ) -> "Linear":
        """A compressed copy of `linear`, with its hooks. Its weight must be BF16.

        `resident` is "palette", or "huffman" for a tenth less memory and less speed.
        With `exact`, each call decodes the weight and runs torch's own matmul, so that the output
        is identical to `linear`'s and not only the weights.
        """
        check_resident(resident)
        _check_copyable(linear)
        if linear.weight.ndim != 2:
            raise ValueError(
                f"a weight must be a matrix, not of shape {tuple(linear.weight.shape)}"
            )
        packed = backends.pack(linear.weight.detach(), resident)
        copy = nn.Linear(1, 1, bias=False, device="meta").train(linear.training)
        copy.out_features, copy.in_features = packed.shape
        copy.weight = CompressedParameter.of(packed)
        if is_meant_to_train(linear.weight):
            keep_trainable(copy.weight, Freeze("weight"))
        if linear.bias is not None:
            copy.bias = nn.Parameter(linear.bias.detach().clone(), linear.bias.requires_grad)
        copy_call_hooks(linear, copy)
        layer = cls.swap_in(copy)
        layer.exact = exact
        watch_training(layer)
        watch_sharing(layer)
        return layer

    @property
    def packed(self) -> PackedWeight | None:
        """The weight's bytes, or None if it has turned dense."""
        return self.runnable("weight")

    def forward(self, input: Tensor) -> Tensor:
        if not is_scripting():  # TorchScript compiles only the last line, and so decodes.
            if linear_obstacle(input):
                return super().forward(input)
            # A module's attributes are slow to look up, and its dictionary is not.
            state = self.__dict__
            parameters = state["_parameters"]
            # Pruning and parametrizations move a parameter out of the table.
            bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
            if is_recorded():
                weight = parameters.get("weight")
                if not isinstance(weight, CompressedParameter) or weight.requires_grad:
                    return super().forward(input)
                return self._call_operator(input, bias)
            packed = self.runnable("weight")
            if packed is None or (bias is not None and type(bias) not in _PLAIN_BIASES):
                return super().forward(input)
            if is_autocast_enabled() or (
                torch.is_grad_enabled()
                and (input.requires_grad or (bias is not None and bias.requires_grad))
            ):
                return self._call_operator(input, bias)
            choice = AUTO
            if state.get("choices") or state.get("exact"):
                choice = self.choice_for(input.numel() // max(1, packed.columns))
            return ops.multiply(packed, input, bias, choice)
        return F.linear(input, self.weight, self.bias)

    def _call_operator(self, x: Tensor, bias: Any) -> Tensor:
        choice = self.choice_for(x.numel() // max(1, self.in_features) if self.choices else 0)
        output: Tensor = ops.linear_op(_autocast(x), self.weight, bias, *choice)
        return output

    def choice_for(self, tokens: int) -> Choice:
        """How a product with that many tokens is run."""
        if self.exact:
            return FULL_DECODE
        for batch_size, choice in self.choices:
            if covers(batch_size, tokens):
                return choice
        return AUTO

    def fusable(self, tokens: int) -> PackedWeight | None:
        """The weight's bytes, if a call would do no more than the default product with them."""
        pipeline, kernel, _ = self.choice_for(tokens)
        if pipeline == "full" or kernel != "auto" or self._parameters.get("bias", True) is not None:
            return None
        return self.runnable("weight")


def _check_copyable(linear: nn.Linear) -> None:
    """Refuse a layer that computes more than a product with the bits of its weight."""
    kind = type(linear)
    if getattr(linear.forward, "__func__", None) not in (nn.Linear.forward, Linear.forward):
        raise UnweightError(
            f"{kind.__name__}: has a forward of its own, which a copy would lose; "
            "unweight.compress_model keeps it"
        )
    if is_foreign(linear.weight):
        raise UnweightError(
            f"{kind.__name__}: its weight is a {type(linear.weight).__name__}, whose values only "
            "its own library knows; give the layer a plain tensor of them first"
        )


def _autocast(x: Tensor) -> Tensor:
    device = x.device.type
    if torch.is_autocast_enabled(device) and x.is_floating_point() and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(device))
    return x
