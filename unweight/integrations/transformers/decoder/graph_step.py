"""One decode step of a transformers model, captured as a CUDA graph.

The graph records the model's own `forward`, with three departures: the cache is static and masked,
q, k and v share a launch, and query heads are folded. A probe checks them at each capture.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from unweight.integrations.transformers.decoder.static_cache import (
    LayerShape,
    StaticKvCache,
    noise_cache,
)
from unweight.integrations.transformers.families import is_known_decoder
from unweight.torch.fusion.cuda_graph import Graph, Uncapturable
from unweight.torch.fusion.qkv import with_fused_qkv
from unweight.torch.guard.plain import stand_in
from unweight.torch.guard.probe import complaint, relative_error

_FOLDED = "unweight_folded"  # Our attention function's name in transformers' registry.


class GraphStep:
    """A captured step, with the tensors that it reads its inputs from."""

    def __init__(
        self, root: Any, cache_name: str, shapes: tuple[LayerShape, ...], capacity: int
    ) -> None:
        self.kv = kv = StaticKvCache(shapes, capacity)
        self._cache_name = cache_name
        batch, device = shapes[0].batch, shapes[0].device
        self._ids, self._positions = (kv.device_length.new_zeros((batch, 1)) for _ in range(2))
        self._is_token = torch.ones((batch, capacity), dtype=torch.bool, device=device)
        self._has_padding = False
        twin = _with_attention(root, _for_graphs)
        self._graph = Graph(lambda: self._call(twin, kv.cache, self._mask()), device)
        self._probe(root)

    def replay(self, cache: Any, ids: Tensor, positions: Tensor | None, mask: Tensor | None) -> Any:
        """The root's output. Nothing here waits for the GPU, or copies from the host."""
        self._load(cache, ids, positions, mask)
        self._graph.replay()
        self.kv.length += 1
        output, static = self._graph.result, self.kv.cache
        return type(output)(**{k: cache if v is static else v.clone() for k, v in output.items()})

    def _load(self, cache: Any, ids: Tensor, positions: Tensor | None, mask: Tensor | None) -> None:
        kv = self.kv
        kv.borrow(cache)
        kv.device_length.fill_(kv.length)
        self._ids.copy_(ids)
        self._positions.copy_(kv.device_length if positions is None else positions)
        if mask is not None:
            self._is_token[:, : kv.length + 1] = mask
        elif self._has_padding:
            self._is_token.fill_(True)
        self._has_padding = mask is not None

    def _mask(self) -> Tensor:
        """Hides padding, unused space, and what has left a window that all layers have.

        Windows that differ between layers are left to the model's own masks.
        """
        kv = self.kv
        ages = kv.device_length - torch.arange(kv.capacity, device=self._ids.device)
        is_seen = self._is_token & (ages >= 0)
        window, *others = {shape.window for shape in kv.shapes}
        return is_seen & (ages < window) if window and not others else is_seen

    def _call(self, root: Any, cache: Any, mask: Tensor) -> Any:
        inputs = {"input_ids": self._ids, "position_ids": self._positions, self._cache_name: cache}
        return root(**inputs, attention_mask=mask, use_cache=True, return_dict=True)

    def _probe(self, root: Any) -> None:
        """Raise `Uncapturable` unless the departures change nothing, on a padded cache of noise.

        Each attention is compared, and then given the stock one's output to pass on. So rounding
        neither adds up over the layers nor breaks a router's tie the other way.
        """
        kv, device = self.kv, self._ids.device
        has_window = any(0 < shape.window < kv.capacity for shape in kv.shapes)
        length = kv.capacity - 1 if has_window else kv.capacity * 3 // 4  # Past any window.
        vocabulary = root.get_input_embeddings().num_embeddings
        ids = torch.full_like(self._ids, vocabulary // 2)
        mask = (torch.arange(length + 1, device=device) % 8 != 1).expand(len(ids), -1)
        self._load(noise_cache(kv.shapes, length), ids, None, mask)
        stock_outputs: list[Tensor] = []

        def noted(attention: nn.Module) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                outputs = attention(*args, **kwargs)
                stock_outputs.append(outputs[0].clone())
                return outputs

            return call

        def compared(attention: nn.Module) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                output, *others = _for_graphs(attention)(*args, **kwargs)
                _compare("attention", output, stock_outputs[0])
                return stock_outputs.pop(0), *others

            return call

        cache = noise_cache(kv.shapes, length)
        expected = self._call(_with_attention(root, noted), cache, mask)
        found = self._call(_with_attention(root, compared), kv.cache, self._mask())
        for name, value in expected.items():
            if value is not cache:
                _compare(name, found[name], value)


def _compare(name: str, found: Any, expected: Any) -> None:
    if not isinstance(expected, Tensor):
        raise Uncapturable(f"the model's {name} is not a tensor, nor the cache that it was given")
    if fault := complaint(relative_error(found, expected)):
        raise Uncapturable(f"in a probe, the captured step's {name} {fault}")


def _with_attention(root: Any, replace: Callable[[nn.Module], Any]) -> Any:
    """A stand-in for `root` that runs the stock code, with each layer's attention replaced."""
    if not is_known_decoder(root):
        return stand_in(root, model=_with_attention(root.model, replace))
    layers = [stand_in(layer, self_attn=replace(layer.self_attn)) for layer in root.layers]
    return stand_in(root, layers=layers)


def _for_graphs(attention: Any) -> Any:
    """A stand-in for `attention` with q, k and v as one launch, and its query heads folded."""
    AttentionInterface.register(_FOLDED, _folded_attention)
    config = copy.deepcopy(attention.config)
    config._attn_implementation = _FOLDED
    return stand_in(with_fused_qkv(attention), config=config)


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
