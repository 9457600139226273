"""Runs unweight.cuda.background during a forward pass through a stack of layers."""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from unweight.cuda import background
from unweight.cuda.launchers import Launcher
from unweight.cuda.tiles import TiledMatrix
from unweight.plans import Choice
from unweight.torch.packed import PackedWeight

# Unless a plan says otherwise, the decoders on the two side streams each take this part of the SMs.
DEFAULT_SHARE_OF_SMS = 1 / 4


class Member(NamedTuple):
    """A matrix of the stack, and how it will run."""

    weight: PackedWeight
    choice: Choice


# For a number of tokens: each layer's members, in the order of use.
Describe = Callable[[int], Sequence[Sequence[Member]]]


def tile_for(choice: Choice, launcher: Launcher) -> str:
    return choice.pipeline if choice.pipeline in launcher.tiles else "palette"


class _Run:
    """It starts at the first product, which brings the number of tokens and the stream."""

    def __init__(self, describe: Describe) -> None:
        self._describe = describe
        self._pass: background.Pass | None = None

    def enter(
        self, launcher: Launcher, stream: int, payload: Tensor, tokens: int
    ) -> background.Pass | None:
        if self._pass is None:
            self._pass = self._start(launcher, stream, payload, tokens)
        position = self._positions.get(payload.data_ptr())
        if position is None or stream != self._pass.stream:
            return None
        self._pass.enter(position)
        return self._pass

    def _start(
        self, launcher: Launcher, stream: int, beside: Tensor, tokens: int
    ) -> background.Pass:
        # Holding the payloads keeps their addresses theirs.
        self._members = [
            [m for m in layer if m.weight.device == beside.device]
            for layer in self._describe(tokens)
        ]
        self._positions: dict[int, int] = {}
        layers: dict[int, list[background.Job]] = {}
        sms = max(1, int(DEFAULT_SHARE_OF_SMS * launcher.device.sms))
        for position, members in enumerate(self._members):
            for weight, choice in members:
                matrix = TiledMatrix(
                    weight.payloads[0].data_ptr(), weight.rows, weight.columns, weight.resident
                )
                is_new = matrix.address not in self._positions  # Layers may share a matrix.
                self._positions.setdefault(matrix.address, position)
                if is_new and matrix.needs_decoding and choice.pipeline != "full":
                    job = background.Job(
                        matrix, tile_for(choice, launcher), choice.decoder_sms or sms
                    )
                    layers.setdefault(position, []).append(job)
        self._scratch = beside.new_empty(background.scratch_bytes(layers), dtype=torch.uint8)
        if launcher.device not in _thread.side_streams:
            _thread.side_streams[launcher.device] = background.SideStreams(launcher.device)
        return background.Pass(
            launcher.huffman,
            _thread.side_streams[launcher.device],
            layers,
            self._scratch.data_ptr(),
            stream,
        )

    def end(self) -> None:
        if self._pass:
            self._pass.end()


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.run: _Run | None = None
        self.side_streams: dict[object, background.SideStreams] = {}


_thread = _ThreadState()


def begin(describe: Describe) -> None:
    """A thread has one run at a time. What a replaced one had left is decoded in line."""
    end()
    _thread.run = _Run(describe)


def end() -> None:
    run, _thread.run = _thread.run, None
    if run:
        run.end()


def enter(launcher: Launcher, stream: int, payload: Tensor, tokens: int) -> background.Pass | None:
    """Call it before every matmul. It gives the pass that `payload` is part of, if there is one."""
    run = _thread.run
    return run.enter(launcher, stream, payload, tokens) if run else None
