"""The `unweight` command. Commands parse, call and print, and import what is heavy when run."""

import atexit
import gc
import os
import sys

import click

from unweight import system
from unweight.cli import (
    bench,
    chat,
    compile,
    compress,
    decompress,
    doctor,
    generate,
    inspect,
    serve,
    store,
    tune,
    verify,
)
from unweight.cli.console import Commands
from unweight.cli.guidance import add_guidance


@click.group(
    "unweight",
    cls=Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="unweight")
def main() -> None:
    """Compress LLM weights without loss, and run models from them.

    Exit status: 0 for success, 1 for a failed check or bad input, 2 for wrong usage.
    """
    system.use_utf8_streams()
    if not sys.stderr.isatty():  # The Hub's client would draw its bars into a log.
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if click.get_current_context().invoked_subcommand in ("compress", "decompress", "store"):
        _tune_for_streaming()


def _tune_for_streaming() -> None:
    # The threads are ours. NumPy's BLAS would start more, which spin for a tenth of a second.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Little of what they allocate is garbage, and the collections at exit alone take 20 ms.
    if "torch" not in sys.modules:  # Or else the process is another program's.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    # glibc would give chunks' buffers back to the system, and fault them in again.
    if mallopt := system.libc_function("mallopt"):
        trim_threshold, mmap_threshold = -1, -3
        mallopt(trim_threshold, 64 << 20)
        mallopt(mmap_threshold, 32 << 20)


for command in (
    compress.compress,
    verify.verify,
    decompress.decompress,
    inspect.inspect,
    store.store,
    generate.generate,
    chat.chat,
    serve.serve,
    tune.tune,
    bench.bench,
    doctor.doctor,
    compile.compile_kernels,
):
    main.add_command(command)
    add_guidance(command)
for command in store.store.commands.values():
    add_guidance(command, "store ")
add_guidance(main)
