"""Spreads a model over devices by its compressed size, and moves activations between them."""

import itertools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from unweight.errors import UnweightError
from unweight.sizes import parse_size
from unweight.torch.backends import backend_for, offsets, selection
from unweight.torch.internals import tree_map_only

# Of a GPU's free memory. The rest is for the cache, for activations and for scratch.
USABLE_SHARE = 0.9
_STRATEGIES = ("auto", "balanced", "sequential")


def one_device(given: Any) -> torch.device:
    """The device that a user's name or number stands for. It raises if that GPU cannot be used."""
    if given == "auto":
        given = next((gpu.type for gpu in selection.gpus_with_kernels()), "cpu")
    elif isinstance(given, int):
        given = f"{torch.accelerator.current_accelerator() or 'cuda'}:{given}"
    try:
        device = torch.device(given or torch.get_default_device())
    except (TypeError, RuntimeError):
        raise UnweightError(
            f"{given!r:.80} is no device; expected cpu, cuda, cuda:N, mps, xpu or auto"
        ) from None
    selection.require(device)
    return device


def units(model: nn.Module) -> Iterator[tuple[str, nn.Module, list[Tensor]]]:
    """The modules that each go whole on one device, with their tensors."""
    whole = set(getattr(model, "_no_split_modules", None) or ())

    def walk(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module, list[Tensor]]]:
        is_whole = type(module).__name__ in whole or (path and path.rpartition(".")[2].isdigit())
        if tensors := [*module.parameters(bool(is_whole)), *module.buffers(bool(is_whole))]:
            yield path, module, tensors
        for name, child in () if is_whole else module.named_children():
            yield from walk(f"{path}.{name}".lstrip("."), child)

    return walk("", model)


class DeviceMap:
    """The device of each part of a model.

    `sizes` has the bytes that tensors will take once compressed. Others count as they are.
    """

    def __init__(
        self, model: nn.Module, device_map: Any, max_memory: Any, sizes: Mapping[Tensor, int]
    ) -> None:
        self._units = {path: module for path, module, _ in units(model)}
        if isinstance(device_map, dict):
            wanted = {prefix: one_device(device) for prefix, device in device_map.items()}
            self.devices = {path: _look_up(wanted, path) for path in self._units}
        elif device_map in _STRATEGIES:
            self.devices = _distribute(
                model, sizes, _capacities(max_memory), device_map != "sequential"
            )
        else:
            self.devices = dict.fromkeys(self._units, one_device(device_map))
        # Layers that share a tensor go where the first of them does.
        homes: dict[Tensor, torch.device] = {}
        for path, _, tensors in units(model):
            self.devices[path] = next((homes[t] for t in tensors if t in homes), self.devices[path])
            homes.update(dict.fromkeys(tensors, self.devices[path]))

    def device_of(self, path: str) -> torch.device:
        return _look_up(self.devices, path)

    def apply(self, model: Any) -> None:
        """Move what is not yet in place. Each layer then runs where it is, the CPU included."""
        if len(devices := set(self.devices.values())) <= 1:
            # transformers' own `to` refuses some quantized models.
            nn.Module.to(model, next(iter(devices), torch.device("cpu")))
            return
        for path, module in model.named_modules():
            if module._parameters or module._buffers:
                device = self.device_of(path)
                module._apply(lambda tensor, device=device: tensor.to(device), recurse=False)
        for path, module in self._units.items():
            module.register_forward_pre_hook(_Mover(self.devices[path]).inputs, with_kwargs=True)
        model.register_forward_hook(_Mover(model.device).output)
        model.hf_device_map = {
            p: d.index if d.type == "cuda" else str(d) for p, d in self.devices.items()
        }


class _Mover:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def inputs(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        return self.output(module, (), (args, kwargs))

    def output(self, module: nn.Module, args: Any, value: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: tensor.to(self.device), value)


def _look_up(devices: Mapping[str, torch.device], path: str) -> torch.device:
    prefix = path
    while prefix and prefix not in devices:
        prefix = prefix.rpartition(".")[0]
    if prefix not in devices:
        raise UnweightError(f"device_map gives no device for {path}, which goes whole on one")
    return devices[prefix]


def _capacities(max_memory: Mapping[Any, Any] | None) -> dict[torch.device, int]:
    """The bytes that each device offers, with the GPUs first.

    The CPU has no limit by default, as mapped weights need not all be in memory at once.
    """
    if max_memory is None:
        gpus = {gpu: USABLE_SHARE * _free_bytes(gpu) for gpu in selection.gpus_with_kernels()}
        max_memory = {**gpus, "cpu": sys.maxsize}
    sizes = {
        one_device(d): parse_size(s) if isinstance(s, str) else int(s)
        for d, s in max_memory.items()
    }
    return dict(sorted(sizes.items(), key=lambda item: (item[0].type == "cpu", item[0].index or 0)))


def _free_bytes(gpu: torch.device) -> int:
    if gpu.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    card = torch.cuda.get_device_properties(gpu)
    # An integrated GPU shares the host's memory, and its driver counts the page cache as taken.
    if card.is_integrated:
        return int(card.total_memory - torch.cuda.memory_allocated(gpu))
    return torch.cuda.mem_get_info(gpu)[0]


def _distribute(
    model: nn.Module,
    sizes: Mapping[Tensor, int],
    capacities: Mapping[torch.device, int],
    is_balanced: bool,
) -> dict[str, torch.device]:
    gpus = [device for device in capacities if device.type != "cpu"]
    if sizes and any(backend_for(gpu).LAYOUT == offsets.LAYOUT for gpu in gpus):
        bits = offsets.EXPECTED_BITS  # That layout has no smaller form for Huffman residence.
        sizes = {t: max(size, int(t.numel() * bits / 8)) for t, size in sizes.items()}
    needs, seen = {}, set[Tensor]()
    for path, _, tensors in units(model):
        needs[path] = sum(sizes.get(t, t.nbytes) for t in set(tensors) - seen)
        seen.update(tensors)
    total, free = sum(needs.values()), dict(capacities)
    if is_balanced and len(gpus) > 1:
        share = total // len(gpus) + max(needs.values())
        if all(free[gpu] >= share for gpu in gpus):
            free |= dict.fromkeys(gpus, share)
    devices, left = {}, list(free)
    for path, size in needs.items():
        left = list(itertools.dropwhile(lambda device: free[device] < size, left))  # noqa: B023
        if not left:
            raise UnweightError(
                f"the model needs {total:,} bytes compressed, and {path} finds no room; raise "
                "max_memory"
            )
        devices[path] = left[0]
        free[left[0]] -= size
    return devices
