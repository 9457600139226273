"""Routed experts: sorting their routes into groups, and the matmul that a launcher is asked for.

The routes never come to the host.
"""

import functools
import struct
from typing import NamedTuple

from unweight.codec.layout import ceil_div
from unweight.cuda.build import compiler
from unweight.cuda.driver import Device
from unweight.cuda.kernel import MAX_PREPARED, Kernel, Launch
from unweight.cuda.tiles import TiledMatrix
from unweight.cuda.variants import ROUTER

_GROUP_BYTES = 16


class Routing(NamedTuple):
    """Each token's int64 experts and FP32 weights, by address. A route to no expert is dropped."""

    chosen_experts: int
    scales: int
    tokens: int
    per_token: int
    experts: int
    group_sizes: tuple[int, ...]  # Those that the launcher has.

    @property
    def routes(self) -> int:
        return self.tokens * self.per_token

    @property
    def group_size(self) -> int:
        """The tile that holds an average expert's routes, with some to spare."""
        wanted = min(self.tokens, 1.5 * self.routes / self.experts)
        return next((size for size in self.group_sizes if size >= wanted), self.group_sizes[-1])

    @property
    def max_groups(self) -> int:
        if self.tokens == 1:
            return self.routes
        return min(self.routes, ceil_div(self.routes, self.group_size) + self.experts - 1)

    @property
    def scratch_bytes(self) -> int:
        """The groups, the order, and then the int32 token at each position."""
        return _GROUP_BYTES * self.max_groups + 8 * self.routes

    def parts(self, scratch: int) -> tuple[int, int, int]:
        order = scratch + _GROUP_BYTES * self.max_groups
        return scratch, order, order + 4 * self.routes


class Router:
    """Launches route.cu, which every GPU backend shares. A single token needs no sorting."""

    def __init__(self, device: Device, is_usable: bool) -> None:
        if is_usable:
            binary = compiler.binary(ROUTER, compiler.arch_name(device.capability))
            self._kernel = Kernel(device, binary, "route")
        self._launch = functools.lru_cache(MAX_PREPARED)(self._prepare)

    def sort(self, routing: Routing, scratch: int, stream: int) -> None:
        sizes = routing.routes, routing.per_token, routing.experts
        launch = self._launch(*sizes, routing.group_size, routing.max_groups)
        launch(stream, False, routing.chosen_experts, *routing.parts(scratch))

    def _prepare(self, *sizes: int) -> Launch:
        return Launch(self._kernel, 1, "4Q", struct.pack("<5I", *sizes))


class Groups(NamedTuple):
    """The struct of groups.cuh."""

    sorted: int = 0
    order: int = 0
    chosen_experts: int = 0
    scales: int = 0
    experts: int = 0
    x_rows_per_route: int = 0


class GroupedMatmul(NamedTuple):
    """Gate and up, or down, for all routes. A matrix is experts of `rows`, padded to whole tiles.

    The input has a row for each sorted route, except that gate and up take a single token's one row
    as it is. Their output is in the same order. That of down is weighted, and in the routes' own.
    """

    routing: Routing
    scratch: int  # What the router wrote.
    matrices: tuple[TiledMatrix, ...]
    rows: int

    @property
    def is_gated(self) -> bool:
        return len(self.matrices) == 2

    @property
    def shares_input(self) -> bool:
        return self.is_gated and self.routing.tokens == 1

    @property
    def groups(self) -> Groups:
        routing = self.routing
        sorting = (0, 0) if routing.tokens == 1 else routing.parts(self.scratch)[:2]
        routes = routing.chosen_experts, routing.scales
        return Groups(*sorting, *routes, routing.experts, not self.shares_input)
