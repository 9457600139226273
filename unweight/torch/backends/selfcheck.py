"""Checks a backend of the offset layout on a device, against the CPU, before its first use.

torch's own operators have given wrong answers in silence on some devices.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from unweight.plans import AUTO
from unweight.torch.backends import cpu, offsets
from unweight.torch.backends.protocol import Backend
from unweight.torch.internals import without_autocast, without_modes
from unweight.torch.packed import PackedWeight

TOKENS = range(1, 10)  # Each count that has a kernel of its own, and one more.
TOLERANCE = 0.02  # Of an output's norm. Rounding to BF16 moves it by under 0.5%.


class WrongAnswer(Exception):
    pass


def fault_of(backend: Backend, device: torch.device) -> str | None:
    """What `backend` gets wrong on `device`, or None."""
    # The caller may be a tracer, or have any default device or autocast in force.
    with without_modes(), torch.no_grad(), cpu.DEVICE, without_autocast():
        try:
            for check in (_check_patterns, _check_products, _check_experts):
                check(backend, device)
        except WrongAnswer as error:
            return str(error)
        except (MemoryError, torch.OutOfMemoryError):
            raise  # A full device says nothing of the code.
        except Exception as error:  # A missing operator, or a kernel that does not compile.
            return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
    return None


def _noise(*shape: int) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float32).bfloat16()


def _weights(*shape: int) -> Tensor:
    """Gaussian weights, with exceptions both below and above the offsets' reach."""
    dense: Tensor = _noise(*shape) / shape[-1] ** 0.5
    dense.view(-1)[::97] = 0
    dense[..., 1, :] *= 2**-30
    dense[..., 1, 2::50] = 0.5
    return dense


def _placed(backend: Backend, device: torch.device, dense: Tensor, parts: int = 1) -> PackedWeight:
    packed = backend.repack(cpu.pack(dense, parts), "palette")
    assert not offsets.is_raw(packed), "a raw weight would check nothing"
    return packed.to(device)


def _expect_bits(what: str, actual: Tensor, expected: Tensor) -> None:
    if not torch.equal(actual.cpu().view(torch.int16), expected.view(torch.int16)):
        raise WrongAnswer(f"{what} gives wrong weights")


def _expect_near(what: str, actual: Tensor | None, expected: Tensor) -> None:
    assert actual is not None, f"{what} is refused"
    errors = (actual.cpu().float() - expected).norm(dim=-1)
    if not (errors <= TOLERANCE * expected.norm(dim=-1)).all():
        raise WrongAnswer(f"{what} is wrong")


def _check_patterns(backend: Backend, device: torch.device) -> None:
    """Every BF16 value, in rows that span the offsets, and then some rows with exceptions."""
    shuffled = _noise(4096).argsort()  # Of both signs and 2,048 offsets.
    lowest = torch.arange(0, 1 << 15, 2048)[:, None]
    every = (lowest + shuffled % 2048 - shuffled // 2048 * 0x8000).to(torch.int16).view(-1, 256)
    dense = torch.cat([every, _weights(7, 256).view(torch.int16)]).view(torch.bfloat16)
    packed = _placed(backend, device, dense)
    _expect_bits("decoding", backend.decode(packed), dense)
    rows = torch.tensor([[0, 255, 130, 262], [257, 259, 256, 0]])
    _expect_bits("a look-up", backend.gather(packed, rows.to(device)), dense[rows])


def _check_products(backend: Backend, device: torch.device) -> None:
    dense, biases = _weights(10, 300), _noise(10)
    packed = _placed(backend, device, dense)
    for tokens in TOKENS:
        x, has_bias = _noise(tokens, 300), tokens % 2
        actual = backend.multiply(
            packed, x.to(device), biases.to(device) if has_bias else None, AUTO
        )
        expected = F.linear(x.float(), dense.float(), biases.float() * has_bias)
        _expect_near(f"the product of {tokens} tokens", actual, expected)


def _check_experts(backend: Backend, device: torch.device) -> None:
    gate_up, down = _weights(3, 2 * 36, 40), _weights(3, 40, 36)
    stacks = _placed(backend, device, gate_up, 2), _placed(backend, device, down)
    _expect_bits("decoding experts", backend.decode(stacks[1]), down)
    x, chosen, weights = _noise(2, 40), torch.tensor([[2, 0], [3, 1]]), _noise(2, 2).sigmoid()
    gate, up = torch.einsum("th,eih->tei", x.float(), gate_up.float()).chunk(2, -1)
    outputs = torch.einsum("tei,ehi->teh", F.silu(gate) * up, down.float())
    shares = (chosen[..., None] == torch.arange(3)) * weights.float()[..., None]
    actual = backend.experts(*stacks, x.to(device), chosen.to(device), weights.to(device))
    _expect_near("the sum of experts", actual, torch.einsum("tke,teh->th", shares, outputs))
