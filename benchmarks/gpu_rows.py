"""The rows that a phase of the GPU report prints: one JSON object a line, with its labels.

Run by itself, it describes the first GPU, or says why there is none.
"""

import importlib.metadata
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click

from unweight.cuda import selection
from unweight.cuda.driver import Device
from unweight.cuda.launchers import Launcher
from unweight.errors import UnweightError

if TYPE_CHECKING:
    import torch

RESERVED_BYTES = 2 << 30  # For contexts, kernels, workspaces and activations.


def emit(launcher: Launcher, table: str, figures: Mapping[str, Any]) -> None:
    """Print figures, labelled with the kernels that were really launched since the last row."""
    launched = launcher.device.launched
    if not launched:
        raise UnweightError(f"{table}: none of our kernels ran, so there is nothing to report")
    print_row(table, launcher.device, launcher.name, " ".join(sorted(launched)), figures)
    launched.clear()


def print_row(
    table: str, card: Device, backend: str, variant: str, figures: Mapping[str, Any]
) -> None:
    labels = {"table": table, "card": card.name, "backend": backend, "variant": variant}
    print(json.dumps({**labels, **figures}), flush=True)


def device() -> "torch.device":
    """The first GPU. A test makes the CPU stand for one, with the PTX executor behind it."""
    import torch

    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def layers_that_fit(wanted: int, layer_bytes: int, free_bytes: float) -> int:
    """How many of the wanted layers a benchmark can hold, if each costs it `layer_bytes`."""
    layers = min(wanted, int((free_bytes - RESERVED_BYTES) // layer_bytes))
    if layers < 1:
        raise click.ClickException("the GPU has too little free memory for one layer")
    return layers


def describe_machine() -> dict[str, Any]:
    card = Device(0)
    packages = ("torch", "transformers", "triton", "cuda-bindings", "vllm")
    installed = {one.name: one.version for one in importlib.metadata.distributions()}
    return {
        "card": card.name,
        "backend": selection.candidates(card)[0],
        "SMs": card.sms,
        "driver": card.driver_version,
        **{name: installed[name] for name in packages if name in installed},
    }


if __name__ == "__main__":
    try:
        print(json.dumps(describe_machine()))
    except UnweightError as error:
        print(json.dumps({"no_gpu": str(error)}))
