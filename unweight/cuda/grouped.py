"""Runs routed experts on Hopper. The routes never come to the host."""

import struct
from typing import NamedTuple

from unweight.codec.layout import ceil_div
from unweight.cuda.hopper import Groups, Hopper
from unweight.cuda.schedule import split
from unweight.cuda.tiles import Product, TiledMatrix
from unweight.cuda.variants import GROUP_SIZES, HOPPER_GROUPED_MATMULS
from unweight.cuda.workspace import Workspace

_ROUTE = struct.Struct("<4Q5I4x")
_GROUP_BYTES = 16


class Routing(NamedTuple):
    """Each token's int64 experts and FP32 weights, by address. A route to no expert is dropped."""

    chosen_experts: int
    scales: int
    tokens: int
    per_token: int
    experts: int

    @property
    def routes(self) -> int:
        return self.tokens * self.per_token

    @property
    def group_size(self) -> int:
        """The tile that holds an average expert's routes, with some to spare."""
        wanted = min(self.tokens, 1.5 * self.routes / self.experts)
        return next((size for size in GROUP_SIZES if size >= wanted), GROUP_SIZES[-1])

    @property
    def most_groups(self) -> int:
        if self.tokens == 1:
            return self.routes
        return min(self.routes, ceil_div(self.routes, self.group_size) + self.experts - 1)

    @property
    def scratch_bytes(self) -> int:
        """The groups, the order, and then the int32 token at each place."""
        return _GROUP_BYTES * self.most_groups + 8 * self.routes

    def parts(self, scratch: int) -> tuple[int, int, int]:
        order = scratch + _GROUP_BYTES * self.most_groups
        return scratch, order, order + 4 * self.routes


def sort_routes(launcher: Hopper, routing: Routing, scratch: int, stream: int) -> None:
    """A single token needs none of this."""
    sizes = (
        routing.routes,
        routing.per_token,
        routing.experts,
        routing.group_size,
        routing.most_groups,
    )
    launcher.router.launch(
        1, (_ROUTE.pack(routing.chosen_experts, *routing.parts(scratch), *sizes),), stream
    )


def multiply(
    launcher: Hopper,
    routing: Routing,
    scratch: int,
    stacks: tuple[TiledMatrix, ...],
    rows: int,
    x: int,
    out: int,
    stream: int,
    workspace: Workspace,
) -> None:
    """`stacks` are gate and up, or down, with each expert's `rows` padded to whole tiles.

    `x` has a row for each sorted route, except that gate and up take a single token's one row as it
    is. Their output is in the same order. That of down is weighted, and in the routes' own order.
    """
    weights, up = stacks[0], stacks[1] if len(stacks) == 2 else None
    variant = next(
        v
        for v in HOPPER_GROUPED_MATMULS
        if (v.tokens, v.matrices) == (routing.group_size, len(stacks))
    )
    is_single = routing.tokens == 1
    schedules = list(split(rows, weights.columns, routing.most_groups, launcher.device.sms))
    # One token's groups are all there, so they can be split evenly. Those of more may be empty.
    schedule = schedules[0 if is_single else -1]
    shares_x = is_single and up is not None
    sorted_groups, order = (0, 0) if is_single else routing.parts(scratch)[:2]
    groups = Groups(
        sorted_groups, order, routing.chosen_experts, routing.scales, routing.experts, not shares_x
    )
    product = Product(weights, x, 1 if shares_x else routing.routes, 0, out, up=up)
    launcher.launch(variant, schedule, product, stream, workspace, groups, rows)
