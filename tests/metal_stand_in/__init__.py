"""Stands in for `torch.mps.compile_shader`: clang compiles the text, and the CPU runs it.

It refuses unknown attributes, wrong address spaces, arguments that do not fit the kernel, accesses
out of bounds, and a barrier that some threads miss. It is not Apple's compiler.
"""

import ctypes
import functools
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from unweight.torch.backends import BACKENDS, metal

HERE = Path(__file__).parent
POSITION = "thread_position_in_grid"  # The one attribute that is known.
ELEMENT_BYTES = {"ushort": 2, "int": 4, "long": 8, "uint4": 16}
MAX_BUFFERS = 31
_CLANG = [sys.executable, "-m", "ziglang", "clang", "-xc++", "-std=c++14", "-nostdinc"]
_TRACED = ["-O2", "-fPIC", "-fsanitize-coverage=func,trace-loads,trace-stores"]

launches = []  # The kernels' names.


class Parameter(NamedTuple):
    type: str
    kind: str  # "*" for a buffer, "&" for a number, and "" for the thread's position.
    is_writable: bool


class Buffer(ctypes.Structure):
    _fields_ = (("begin", ctypes.c_void_p), ("end", ctypes.c_void_p), ("writable", ctypes.c_bool))


def _run(*command, text=None):
    run = subprocess.run(command, input=text, capture_output=True, text=True)
    if run.returncode:
        raise SyntaxError(re.search(r"error.*|$", run.stderr)[0] or run.stderr)
    return run.stdout


def _parameter(text):
    for pattern in (
        r"(?:const )?device (\w+) ?(\*) ?\w+",
        r"constant (long) ?(&) ?\w+",
        rf"(uint[23])() \w+ \[\[{POSITION}]]",
    ):
        if found := re.fullmatch(pattern, " ".join(text.split())):
            return Parameter(*found.groups(), found[0].startswith("device"))
    raise SyntaxError(f"a kernel cannot take `{text.strip()}`")


def _caller(name, parameters):
    """C++ that calls a kernel with its arguments in an array."""
    values = [
        f"{p.type}{{{', '.join(f'at[{axis}]' for axis in range(int(p.type[-1])))}}}"
        if not p.kind
        else f"{'*' * (p.kind == '&')}({p.type}*)bound[{number}]"
        for number, p in enumerate(parameters)
    ]
    return f'extern "C" void call_{name}(void** bound, uint* at) {{ {name}({", ".join(values)}); }}'


class Library:
    def __init__(self, source):
        text = _run(*_CLANG, "-E", "-P", "-", text=source.replace("#include <metal_stdlib>", ""))
        if unknown := set(re.findall(r"\[\[(.*?)]]", text)) - {POSITION}:
            raise SyntaxError(f"unknown attribute {min(unknown)}")
        self._kernels = {
            name: [*map(_parameter, parameters.split(","))]
            for name, parameters in re.findall(r"\bkernel void (\w+)\((.*?)\)", text, re.DOTALL)
        }
        # One threadgroup runs at a time, so its arrays can be static.
        text = re.sub(r"\bthreadgroup \w+ \w+\[", r"static \g<0>", text)
        text = ("#include <metal_stdlib>\n" if "<metal_stdlib>" in source else "") + text
        clang = [*_CLANG, f"-I{HERE}", "-Wall", "-Werror", "-Wno-unknown-attributes"]
        _run(*clang, "-DWITH_ADDRESS_SPACES", "-fsyntax-only", "-", text=text)
        # Loads and stores are traced only in the default address space.
        text += "\n".join(_caller(*kernel) for kernel in self._kernels.items())
        with tempfile.TemporaryDirectory() as folder:
            kernels, library = f"{folder}/kernels.o", f"{folder}/kernels.so"
            _run(*clang, *_TRACED, "-c", "-", "-o", kernels, text=text)
            _run("c++", "-O2", "-shared", "-fPIC", kernels, HERE / "dispatch.cpp", "-o", library)
            self._library = ctypes.CDLL(library)
        self._library.dispatch.restype = ctypes.c_char_p

    def __getattr__(self, name):
        if name not in self._kernels:
            raise AttributeError(f"there is no kernel named {name}")
        return functools.partial(self._launch, name)

    def _launch(self, name, *arguments, threads, group_size):
        parameters = [parameter for parameter in self._kernels[name] if parameter.kind]
        assert len(arguments) == len(parameters) <= MAX_BUFFERS, "the arguments do not fit"
        assert len(threads) == len(group_size) <= 3 and min(threads) > 0, "the grid is wrong"
        assert set(group_size[1:]) <= {1}, "the stand-in's threadgroups have one dimension"
        tensors = [*map(_bind, arguments, parameters)]
        buffers = [
            Buffer(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes, parameter.is_writable)
            for tensor, parameter in zip(tensors, parameters, strict=True)
        ]
        bound = (ctypes.c_void_p * len(buffers))(*(buffer.begin for buffer in buffers))
        buffers.append(Buffer(at := ctypes.addressof(bound), at + ctypes.sizeof(bound), False))
        fault = self._library.dispatch(
            getattr(self._library, f"call_{name}"),
            bound,
            (Buffer * len(buffers))(*buffers),
            len(buffers),
            (ctypes.c_uint * 3)(*(*threads, 1, 1)[:3]),
            group_size[0],
        )
        if fault:
            raise RuntimeError(f"{name}: {fault.decode()}")
        launches.append(name)


def _bind(argument, parameter):
    """The memory that the kernel sees. torch passes an int as 64 bits, and a tensor's address."""
    if parameter.kind == "&":
        assert type(argument) is int, f"{argument!r} is no int"
        return torch.tensor([argument], device="cpu")
    size = ELEMENT_BYTES[parameter.type]
    assert argument.device == metal.DEVICE, f"a buffer is on {argument.device}"
    assert argument.is_contiguous() and not argument.is_neg(), "the strides would be lost"
    assert size in (16, argument.itemsize), f"{argument.dtype} is no {parameter.type}"
    assert argument.storage_offset() * argument.itemsize % size == 0, "a buffer is misaligned"
    if parameter.is_writable:  # So that nothing left in an output can pass for a result.
        ctypes.memset(argument.data_ptr(), 0xFF, argument.nbytes)
    return argument


_compile = functools.cache(Library)


def install(monkeypatch, device):
    """Makes `device`, whose memory must be the host's, stand for a Mac's GPU."""
    if sys.platform != "linux":
        pytest.skip("Metal's stand-in is for Linux")
    launches.clear()
    monkeypatch.setattr(torch.mps, "compile_shader", _compile)
    for name in ("_library", "_kernel"):
        monkeypatch.setattr(metal, name, functools.cache(getattr(metal, name).__wrapped__))
    monkeypatch.setattr(metal, "DEVICE", device)
    monkeypatch.setitem(BACKENDS, device.type, metal)
    return device
