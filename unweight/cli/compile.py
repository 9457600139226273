"""`unweight compile`."""

from pathlib import Path

import click

from unweight.cli import show
from unweight.cli.console import Report, reporting
from unweight.cli.options import (
    PATH,
)


@click.command("compile")
@click.option("--arch", default="sm_90a", show_default=True, help="sm_80, sm_89, sm_120 and so on.")
@click.option("-o", "--output", type=PATH, metavar="DIR", required=True)
@reporting(show.compiled)
def compile_kernels(arch: str, output: Path) -> Report:
    """Write every GPU kernel's PTX and cubin. It needs no GPU.

    DIR can then serve as UNWEIGHT_CACHE.
    """
    from unweight.cuda.build import compiler

    facts = ("name", "threads", "registers", "shared_bytes", "spill_bytes")
    built = compiler.compile_all(arch, output)
    return {"output": str(output), "kernels": [{f: getattr(b, f) for f in facts} for b in built]}
