"""`unweight inspect`."""

import click

from unweight.cli import show
from unweight.cli.console import Report, progress_bars, reporting
from unweight.cli.options import revision_option
from unweight.files.names import holds_bundle, is_bundle_part


@click.command()
@click.argument("path")
@click.option("--tensors", is_flag=True, help="Also list each tensor.")
@revision_option
@reporting(show.inspected)
def inspect(path: str, tensors: bool, revision: str | None) -> Report:
    """Describe a bundle, or a model and its bundles' sizes."""
    from unweight.archive import added, reports
    from unweight.checkpoint import hub, repo_files
    from unweight.checkpoint.folder import open_model
    from unweight.delta.chain import open_bundle

    def select(names: list[str]) -> list[str]:
        if holds_bundle(names):
            return list(filter(is_bundle_part, names))
        return repo_files.to_store(names, path.partition("/")[2])

    location = hub.locate(path, revision, select=select)
    hub.check_whole(location)
    if location.is_bundle:
        bundle = open_bundle(location)
        report, listed = reports.describe_bundle(bundle), reports.list_bundle_tensors(bundle)
        report["added"] = added.added_files(location, bundle.manifest)
    else:
        model = open_model(location)
        with progress_bars() as progress:
            report = reports.describe_model(model, progress)
        listed = reports.list_model_tensors(model)
    return report | {"tensor_list": list(listed)} if tensors else report
