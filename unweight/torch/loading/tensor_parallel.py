"""Tensor parallelism on torch.distributed. Each rank keeps only its own shards, compressed.

A block whose projections the model's own plan marks "colwise" and "rowwise" is cut along its heads
or its inner size. Experts are dealt out whole. Either way the ranks add up their results.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from unweight.errors import UnweightError
from unweight.plans import projection_of
from unweight.torch.fusion.swiglu import SwiGlu
from unweight.torch.loading.packing import Shard
from unweight.torch.loading.parameters import ModelParameter


def join_ranks() -> torch.device:
    """Start the process group unless the caller has, and return this rank's device."""
    if not dist.is_initialized() and "RANK" not in os.environ:
        raise UnweightError("tp_plan needs several processes; start this program with torchrun")
    device = torch.device("cpu")
    if torch.cuda.is_available() and not (dist.is_initialized() and dist.get_backend() == "gloo"):
        device = torch.device(
            "cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
        )
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return device


class Sharding:
    """This rank's shard of each weight.

    A block stays whole if it cannot be cut evenly, or if its plan has any other style.
    """

    def __init__(self, model: Any, weights: Sequence[ModelParameter]) -> None:
        self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        self.shards: dict[str, Shard] = {}
        styles, blocks = dict(model.tp_plan or {}), defaultdict(list)
        for weight in weights:
            if len(weight.owners) == 1:
                blocks[weight.path if len(weight.shape) == 3 else _parent(weight.path)].append(
                    weight
                )
        for path, members in blocks.items():
            block = model.get_submodule(path)
            if len(members[0].shape) == 3:
                is_plain = len(members) == len(block._parameters) and not getattr(
                    block, "has_post_expert_norm", False
                )
                cuts = [(weight, 0) for weight in members] if is_plain else []
            else:
                cuts = self._cuts_of_block(path, block, members, styles)
            if all(weight.shape[dimension] % self._ranks == 0 for weight, dimension in cuts):
                for weight, dimension in cuts:
                    size = weight.shape[dimension] // self._ranks
                    self.shards[weight.name] = Shard(dimension, self._rank * size, size)
        if not self.shards:
            raise UnweightError(
                f"{type(model).__name__}: has no block that {self._ranks} ranks can share evenly"
            )

    def _cuts_of_block(
        self, path: str, block: nn.Module, members: list[ModelParameter], styles: dict[str, str]
    ) -> list[tuple[ModelParameter, int]]:
        prefix = projection_of(f"{path}.")
        # One plan serves a model's dense and sparse layers, so it may name parts that this lacks.
        planned = {
            name: style
            for name, style in styles.items()
            if name.startswith(prefix)
            and not style.startswith("replicated")
            and hasattr(block, name.removeprefix(prefix).partition(".")[0])
        }
        dimensions = {"colwise": 0, "rowwise": 1}
        cuts = [
            (w, dimensions[style])
            for w in members
            if (style := planned.get(projection_of(w.path))) in dimensions
        ]
        head = getattr(block, "head_dim", 1) * self._ranks
        is_understood = len(cuts) == len(planned) and [d for _, d in cuts].count(1) == 1
        return cuts if is_understood and all(w.shape[d] % head == 0 for w, d in cuts) else []

    def connect(self, model: nn.Module) -> None:
        """Cut the biases and hook the sums of the ranks, once the shards are in place."""
        for key, shard in self.shards.items():
            path, _, name = key.rpartition(".")
            module: Any = model.get_submodule(path)
            if name == "down_proj":
                module.num_experts = shard.size
                module.register_forward_pre_hook(_LocalRoutes(shard), with_kwargs=True)
                module.register_forward_hook(_add_ranks)
            if name != "weight":
                continue
            module.out_features, module.in_features = module.weight.shape
            if module.bias is not None and shard.dimension == 0:
                module.bias = nn.Parameter(module.bias.detach().narrow(*shard).clone())
            elif self._rank:
                module.bias = None
            if shard.dimension == 1:
                # A hook on a projection would stop its MLP from being fused.
                parent = model.get_submodule(_parent(path))
                (parent if isinstance(parent, SwiGlu) else module).register_forward_hook(_add_ranks)
        model.register_state_dict_pre_hook(_refuse_saving)
        model.register_forward_pre_hook(_check_same_tokens, with_kwargs=True)
        if generate := getattr(model, "generate", None):
            vars(model)["generate"] = partial(_generate_as_first_rank, generate)


def _parent(path: str) -> str:
    return path.rpartition(".")[0]


class _LocalRoutes(NamedTuple):
    """A hook that numbers routes for this rank. Others' go to no expert, with no weight."""

    shard: Shard

    def __call__(self, module: Any, args: Any, kwargs: Any) -> Any:
        given = (
            dict(zip(("hidden_states", "top_k_index", "top_k_weights"), args, strict=False))
            | kwargs
        )
        x, chosen, weights = (
            given["hidden_states"],
            given["top_k_index"] - self.shard.start,
            given["top_k_weights"],
        )
        is_foreign = (chosen < 0) | (chosen >= self.shard.size)
        return (
            x,
            chosen.masked_fill(is_foreign, self.shard.size),
            weights.masked_fill(is_foreign, 0),
        ), {}


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor) -> Tensor:
        total = part.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        dist.all_reduce(total)
        return total.to(part.dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        raise UnweightError("a tensor-parallel compressed model is for inference only")


def _add_ranks(module: nn.Module, args: Any, output: Tensor) -> Any:
    return _Sum.apply(output)  # type: ignore[no-untyped-call]


def _generate_as_first_rank(generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Runs `generate` from the first rank's random state, so that all sample the same tokens."""
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    states = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]
    dist.broadcast_object_list(states, 0)
    with torch.random.fork_rng(gpus, enabled=dist.get_rank() > 0):
        torch.set_rng_state(states[0])
        for gpu in gpus:
            torch.cuda.set_rng_state(states[1], gpu)
        return generate(*args, **kwargs)


def _check_same_tokens(model: nn.Module, args: Any, kwargs: Any) -> None:
    """Ranks that ran different tokens would add up their results all the same."""
    tokens = args[0] if args else kwargs.get("input_ids")
    if not isinstance(tokens, Tensor) or tokens.is_floating_point():
        return
    places = torch.arange(1, tokens.numel() + 1, device=tokens.device)
    digest = ((tokens.flatten().long() + 1) * places.square()).sum()
    extremes = torch.stack([digest, -digest])
    dist.all_reduce(extremes, dist.ReduceOp.MAX)
    if extremes.sum():
        raise UnweightError("the ranks were given different tokens; give each the same input")


def _refuse_saving(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    raise UnweightError("this rank holds only its shards; `unweight decompress` restores the model")
