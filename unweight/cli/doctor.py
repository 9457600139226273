"""`unweight doctor`."""

from importlib.util import find_spec

import click

from unweight.cli import show
from unweight.cli.console import Report, reporting
from unweight.errors import UnweightError


@click.command()
@reporting(show.diagnosed)
def doctor() -> Report:
    """Say which kernels run on this machine, and why.

    Each GPU's self-checks are run again, and their cached verdicts replaced.
    """
    from unweight import _native
    from unweight.cuda import selection
    from unweight.cuda.build import binaries

    report: Report = {"cpu": _native.active_isa(), "cache": str(binaries.cache_folder())}
    try:
        gpus, no_gpu = list(selection.diagnose()), None
    except UnweightError as error:
        gpus, no_gpu = [], str(error)
    if find_spec("torch"):
        from unweight.torch.backends import diagnosis

        gpus = diagnosis.diagnose(gpus)
    return report | {"gpus": gpus, "no_gpu": None if gpus else no_gpu}
