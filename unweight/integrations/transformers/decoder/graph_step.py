"""One decode step of a transformers model, captured as a CUDA graph.

The graph records the model's own `forward`, with a static, masked cache and the fused modules of
`graph_modules`. A probe checks those at each capture.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from unweight.integrations.transformers.decoder.graph_modules import fused, with_replaced
from unweight.integrations.transformers.decoder.static_cache import (
    LayerShape,
    StaticKvCache,
    noise_cache,
)
from unweight.torch.fusion.cuda_graph import Graph, Uncapturable
from unweight.torch.guard.probe import complaint, relative_error
from unweight.torch.internals import tree_map_only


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
        twin = with_replaced(root, fused)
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

        It is the bias that attention adds, which each layer would otherwise work out again. Windows
        that differ between layers are left to the model's own masks.
        """
        kv = self.kv
        ages = kv.device_length - torch.arange(kv.capacity, device=self._ids.device)
        is_seen = self._is_token & (ages >= 0)
        window, *others = {shape.window for shape in kv.shapes}
        if others:
            return is_seen
        is_seen = is_seen & (ages < window) if window else is_seen
        return is_seen[:, None, None].to(kv.shapes[0].dtype).log()

    def _call(self, root: Any, cache: Any, mask: Tensor) -> Any:
        inputs = {"input_ids": self._ids, "position_ids": self._positions, self._cache_name: cache}
        return root(**inputs, attention_mask=mask, use_cache=True, return_dict=True)

    def _probe(self, root: Any) -> None:
        """Raise `Uncapturable` unless the departures change nothing, on a padded cache of noise.

        Each fused module is compared, and then passes on the stock one's output. So rounding
        neither adds up over the layers nor breaks a router's tie the other way.
        """
        kv, device = self.kv, self._ids.device
        has_window = any(0 < shape.window < kv.capacity for shape in kv.shapes)
        length = kv.capacity - 1 if has_window else kv.capacity * 3 // 4  # Past any window.
        vocabulary = root.get_input_embeddings().num_embeddings
        ids = torch.full_like(self._ids, vocabulary // 2)
        mask = (torch.arange(length + 1, device=device) % 8 != 1).expand(len(ids), -1)
        self._load(noise_cache(kv.shapes, length), ids, None, mask)
        stock_outputs: list[Any] = []

        def noted(name: str, module: nn.Module) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                outputs = module(*args, **kwargs)
                stock_outputs.append(tree_map_only(Tensor, Tensor.clone, outputs))
                return outputs

            return call

        def compared(name: str, module: nn.Module) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                found, expected = fused(name, module)(*args, **kwargs), stock_outputs.pop(0)
                if isinstance(found, tuple):
                    _compare("attention", found[0], expected[0])
                else:
                    _compare(name, found, expected)
                return expected

            return call

        cache = noise_cache(kv.shapes, length)
        expected = self._call(with_replaced(root, noted), cache, mask)
        found = self._call(with_replaced(root, compared), kv.cache, self._mask())
        for name, value in expected.items():
            if value is not cache:
                _compare(name, found[name], value)


def _compare(name: str, found: Any, expected: Any) -> None:
    if not isinstance(expected, Tensor):
        raise Uncapturable(f"the model's {name} is not a tensor, nor the cache that it was given")
    if fault := complaint(relative_error(found, expected)):
        raise Uncapturable(f"in a probe, the captured step's {name} {fault}")
