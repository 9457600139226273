"""The reports of the `store` commands, as text for people."""

from collections import defaultdict

import click

from unweight.cli.console import Report, plain
from unweight.cli.show import file_notes, say, table
from unweight.sizes import size_text

_MAX_INDENTS = 8  # A chain of training steps can be thousands deep.


def _sizes(entry: Report) -> list[str]:
    source, stored = entry["source_bytes"], entry["stored_bytes"]
    return [size_text(source), size_text(stored), f"{stored / source:.1%}" if source else ""]


def _written(entry: Report) -> str:
    source, stored, share = _sizes(entry)
    base = f"against {entry['base']}" if entry["base"] else "with no base"
    return f"{entry['name']}: {source} -> {stored} ({share}), {base}"


def added(report: Report) -> None:
    verbs = {"added": "Added", "unchanged": "Already holds", "repaired": "Repaired"}
    for entry in report["entries"]:
        say(f"{verbs[entry['outcome']]} {_written(entry)}")
        file_notes(entry)


def listed(report: Report) -> None:
    children: defaultdict[str | None, list[Report]] = defaultdict(list)
    for entry in reversed(report["entries"]):
        children[entry["base"]].append(entry)
    rows, pending = [], children[None]
    while pending:
        entry = pending.pop()
        name = "  " * min(entry["depth"], _MAX_INDENTS) + plain(entry["name"])
        rows.append([name, plain(entry["base"] or "-"), *_sizes(entry)])
        pending += children[entry["name"]]
    total = ["Total", "", *_sizes(report)]
    table(("Entry", "Base", "Original", "Stored", "Share"), [*rows, total])
    lost([entry for entry in report["entries"] if entry["error"]])


def lost(entries: list[Report]) -> None:
    for entry in entries:
        click.echo(plain(f"Cannot restore {entry['name']}: {entry['error']}"), err=True)


def verified(report: Report) -> None:
    count = len(report["entries"])
    say(f"Verified {report['store']}: {count} {'entry' if count == 1 else 'entries'}, all intact")


def removed(report: Report) -> None:
    for entry in report["rewritten"]:
        say(f"Rewrote {_written(entry)}")
    say(f"Removed {', '.join(report['removed'])}")
