"""Stand-ins for a decoder's attention and norms, which take fewer kernels for one token.

Under a CUDA graph a small kernel still costs about two microseconds, and a stock layer has forty.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from unweight.integrations.transformers.families import is_known_decoder
from unweight.torch.fusion.qkv import with_fused_qkv
from unweight.torch.guard.plain import stand_in

_FOLDED = "unweight_folded"  # Our attention function's name in transformers' registry.
_ATTENTION = "self_attn"
_ROPE = "apply_rotary_pos_emb"

_rotations = WeakTensorKeyDictionary()  # By the cosines of a step that is under way.


def with_replaced(root: Any, replace: Callable[[str, nn.Module], Any]) -> Any:
    """A stand-in for `root` that runs the stock code, with each attention and norm replaced."""
    if not is_known_decoder(root):
        return stand_in(root, model=with_replaced(root.model, replace))
    layers = [stand_in(layer, **_replacements(layer, replace)) for layer in root.layers]
    return stand_in(root, layers=layers, **_replacements(root, replace))


def _replacements(parent: nn.Module, replace: Callable[[str, nn.Module], Any]) -> dict[str, Any]:
    return {
        name: replace(name, child)
        for name, child in parent.named_children()
        if name == _ATTENTION or _is_rms_norm(child)
    }


def _is_rms_norm(module: nn.Module) -> bool:
    """Whether it is one of transformers' plain norms. Those that add one to the weight say eps."""
    return type(module).__name__.endswith("RMSNorm") and "variance_epsilon" in vars(module)


def fused(name: str, module: Any) -> Any:
    """The stand-in for a module that `with_replaced` offers."""
    return _fused_attention(module) if name == _ATTENTION else _fused_norm(module)


def _fused_norm(norm: Any) -> Callable[[Tensor], Tensor]:
    def call(x: Tensor) -> Tensor:
        if (x.dtype, x.shape[-1:]) != (norm.weight.dtype, norm.weight.shape):
            stock: Tensor = norm(x)
            return stock
        return F.rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon)

    return call


def _fused_attention(attention: Any) -> Any:
    """A stand-in for `attention`: one launch for q, k and v, folded heads and a quicker RoPE."""
    AttentionInterface.register(_FOLDED, _folded_attention)
    config = copy.deepcopy(attention.config)
    config._attn_implementation = _FOLDED
    twin = stand_in(with_fused_qkv(attention), config=config, **_replacements(attention, fused))
    # Its own code, in a copy of its module's names, so that nothing else sees the change.
    stock = inspect.unwrap(type(attention).forward)
    if rope := stock.__globals__.get(_ROPE):
        names = stock.__globals__ | {_ROPE: functools.partial(_rotate, rope)}
        forward = FunctionType(stock.__code__, names, None, stock.__defaults__, stock.__closure__)
        return stand_in(twin, forward=MethodType(forward, twin))
    return twin


def _rotate(rope: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """One token's rotary embedding as two matmuls, where the stock `rope` takes ten kernels.

    It is linear, so its matrix is what it makes of the identity. All layers with `cos` share that.
    """
    batch, _, _, size = query.shape
    if cos not in _rotations:
        identity = torch.eye(size, dtype=query.dtype, device=query.device)
        heads = identity[None, :, None].expand(batch, -1, -1, -1)
        _rotations[cos] = rope(heads, heads[:, :1], cos, sin)[0].squeeze(2)
    rotation = _rotations[cos]
    return tuple((x.squeeze(2).to(rotation.dtype) @ rotation).unsqueeze(2) for x in (query, key))


def _folded_attention(
    module: nn.Module, query: Tensor, key: Tensor, *args: Any, **options: Any
) -> tuple[Tensor, Any]:
    """transformers' sdpa for one token, which reads each cached key and value once.

    The query heads that share a key head become that head's rows. Given a mask, transformers 5.17
    would instead copy the whole cache for each of them.
    """
    batch, heads, _, size = query.shape
    rows = query.reshape(batch, key.shape[1], heads // key.shape[1], size)
    ungrouped = stand_in(module, num_key_value_groups=1, is_causal=False)
    output, weights = ALL_ATTENTION_FUNCTIONS["sdpa"](ungrouped, rows, key, *args, **options)
    return output.transpose(1, 2).reshape(batch, 1, heads, -1), weights
