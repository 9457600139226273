"""Reports as text for people."""

from collections.abc import Iterable, Sequence

import click

from unweight.archive.gates import has_other_files, left_out_of_gates
from unweight.cli.console import Report, plain
from unweight.sizes import size_text

_BAR_WIDTH = 40
_LEAST_SHARE_SHOWN = 1e-4
_FAULTS = {
    "missing": "missing",
    "not downloaded": "not downloaded",
    "unusable": "changed, damaged or without a base of its own",
}


def say(line: str = "") -> None:
    click.echo(plain(line))


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """The first column is set left, and the others right."""
    lines = [headings, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for first, *rest in lines:
        cells = (cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True))
        say("  ".join([first.ljust(widths[0]), *cells]).rstrip())


def _shrinkage(report: Report) -> str:
    reduction = report["reduction_percent"]
    return (
        f"{size_text(report['source_bytes'])} -> {size_text(report['bundle_bytes'])}, "
        f"{abs(reduction):.2f}% {'smaller' if reduction >= 0 else 'larger'}"
    )


def _files(report: Report) -> str:
    count = len(report["files"])
    return f"{count} file{'s' * (count != 1)}"


def file_notes(report: Report) -> None:
    for path, reason in report["not_stored"].items():
        say(f"Not stored: {path} ({reason})")
    for path in report["secrets"]:
        say(f"May hold secrets: {path}")
    for path in report.get("added", ()):
        say(f"Not part of the bundle: {path}")


def _sizes(report: Report, gates: str = "") -> None:
    say(f"Weights: {_shrinkage(report)}{gates}")
    if has_other_files(report):
        say(f"All files: {_shrinkage(report['whole'])}")


def _base(report: Report) -> None:
    names = []
    for base in report["bases"]:
        hub = base["hub"] and f"{base['hub']['repo']} at {base['hub']['commit']}"
        names.append(", in ".join(filter(None, (hub, base["path"]))) or base["recorded"])
        say(f"Base: {names[-1]}")
    faults = [
        f"{name} is {_FAULTS[base['state']]}"
        for name, base in zip(names, report["bases"], strict=True)
        if base["state"] != "found"
    ]
    its = "its bases" if names[1:] else "its base"
    if faults:
        say(f"This bundle is useless without {its}, and {faults[-1]}.")
    elif names:
        keep = "them all" if names[1:] else "the base"
        say(f"This bundle is useless without {its}. Keep {keep}, unchanged.")


def compressed(report: Report) -> None:
    say(f"Wrote {report['bundle']}: {_shrinkage(report['whole'])}")
    if has_other_files(report):
        say(f"Weights: {_shrinkage(report)}")
    say(f"Decoded it again: {_files(report)}, identical to the source")
    _base(report)
    file_notes(report)


def _verdict(report: Report) -> str:
    if not (model := report["compared_with"]):
        kind = "SHA-256" if all(file["sha256"] for file in report["files"]) else "XXH3"
        return f"{_files(report)}, identical to the source's {kind} digests"
    if hub := report["compared_hub"]:
        model += f" at {hub['commit']}"
    if others := len(report["files"]) - len(report["compared"]):
        return f"{report['compared'][0]} is identical to {model}; {others} more checked by digest"
    if report["not_stored"]:
        return f"{_files(report)}, the same as in {model}; {len(report['not_stored'])} not stored"
    return f"{_files(report)}, identical to {model}"


def verified(report: Report) -> None:
    say(f"Verified {report['bundle']}: {_verdict(report)}")
    gates = ""
    if report["min_reduction"] is not None:
        gates += f" (at least {report['min_reduction']:g}%)"
    if report["max_size"] is not None:
        gates += f" (at most {size_text(report['max_size'])})"
    _sizes(report, gates)
    if gates and (note := left_out_of_gates(report)):
        say(f"Note: {note}")
    _base(report)
    file_notes(report)
    if logits := report.get("logits"):

        def row(mode: str) -> list[str]:
            found = logits[mode]
            difference = "identical" if found["identical"] else f"{found['largest_difference']:g}"
            return [
                mode,
                f"{found['top1_agreement']:.1%}",
                f"{found['perplexity']:.4f}",
                difference,
            ]

        say(f"Logits of {logits['tokens']} tokens:")
        source = ["source", "", f"{logits['source_perplexity']:.4f}", ""]
        table(
            ("", "Top-1 agreement", "Perplexity", "Largest difference"),
            [source, row("exact"), row("fused")],
        )


def restored(report: Report) -> None:
    say(f"Restored {report['output']}: {_files(report)}, identical to the source")
    file_notes(report)


def inspected(report: Report) -> None:
    (_bundle if report["kind"] == "bundle" else _model)(report)
    file_notes(report)
    if "tensor_list" in report:
        say()
        headings = ("Tensor", "Shape", "Type", "Encoding", "Source", "Stored")
        table(headings, map(_tensor_row, report["tensor_list"]))


def _encodings(tensors: Report) -> str:
    """The encodings of a tensor or a role, and the ranks of its low-rank terms."""
    words = list(tensors["encodings"])
    if ranks := tensors["ranks"]:
        least, most = min(ranks), max(ranks)
        words.append(f"rank {least}" if least == most else f"ranks {least} to {most}")
    return ", ".join(words)


def _tensor_row(tensor: Report) -> list[str]:
    return [
        plain(tensor["name"]),
        " x ".join(map(str, tensor["shape"])) or "scalar",
        plain(tensor["dtype"]),
        _encodings(tensor) or "none",
        size_text(tensor["source_bytes"]),
        size_text(tensor["stored_bytes"]),
    ]


def _bundle(report: Report) -> None:
    only = f", {report['only']} only" if report["only"] else ""
    say(f"{report['bundle']}: {report['for']} bundle{only}, format {report['format']}")
    if report["hub"]:
        say(f"Source: {report['hub']['repo']} at {report['hub']['commit']}")
    _base(report)
    _sizes(report)
    say()
    table(
        ("Tensors", "Count", "Source", "Stored", "Bits/weight", "Encoding"),
        (
            (
                role,
                str(total["tensors"]),
                size_text(total["source_bytes"]),
                size_text(total["stored_bytes"]),
                f"{8 * total['stored_bytes'] / max(1, total['weights']):.2f}",
                _encodings(total),
            )
            for role, total in report["roles"].items()
        ),
    )
    say()
    table(
        ("File", "Size", "SHA-256"),
        (
            (plain(f["path"]), size_text(f["bytes"]), (f["sha256"] or "none")[:16])
            for f in report["files"]
        ),
    )


def _model(report: Report) -> None:
    tensors = ", ".join(f"{count} {dtype}" for dtype, count in report["tensors"].items()) or "no"
    say(f"{report['model']}: {tensors} tensors, {size_text(report['source_bytes'])}")
    if total := sum(report["exponents"].values()):
        shares = {int(exponent): count / total for exponent, count in report["exponents"].items()}
        say()
        say(f"BF16 exponents carry {report['exponent_entropy_bits']:.2f} of their 8 bits:")
        for exponent, share in shares.items():
            if share >= _LEAST_SHARE_SHOWN:
                label = {0: "0, tiny", 255: "inf, NaN"}.get(exponent, f"2^{exponent - 127}")
                bar = "#" * round(_BAR_WIDTH * share / max(shares.values()))
                say(f"{label:>9} {share:7.2%} {bar}".rstrip())
        if rare := [share for share in shares.values() if share < _LEAST_SHARE_SHOWN]:
            say(f"{f'{len(rare)} rarer':>9} {sum(rare):7.2%}")
    say()
    for purpose, sizes in report["expected"].items():
        say(f"Expected --for {purpose + ':':<13} {_shrinkage(sizes)}")
        if has_other_files(sizes):
            say(f"{'All files:':>28} {_shrinkage(sizes['whole'])}")


def generated(report: Report) -> None:
    click.echo()
    line = f"first token after {report['first_token_seconds']:.2f} s"
    if rate := report["tokens_per_second"]:
        line = f"{report['new_tokens']} tokens at {rate:.1f} tokens/s, {line}"
    click.echo(f"{line}; {size_text(report['weight_bytes'])} of weights in memory", err=True)


def tuned(report: Report) -> None:
    def row(batch: Report) -> list[str]:
        before, after = batch["tokens_per_second"].values()
        return [str(batch["batch_size"]), f"{before:.1f}", f"{after:.1f}", f"{after / before:.2f}x"]

    say(f"Tokens/s on {report['hardware']}:")
    table(("Batch", "Before", "After", "Ratio"), map(row, report["batches"]))
    if report["memory_bytes"]:
        say(
            f"Memory: {size_text(report['memory_bytes'])} of "
            f"{size_text(report['memory_budget_bytes'])}, "
            f"scratch included, with {len(report['hard_layers'])} layers Huffman-resident"
        )
    say(f"Wrote {report['plan']}")


def benchmarked(report: Report) -> None:
    rows, columns = report["shape"]
    on_cpu = f"{report['isa']}, {report['threads']} threads"
    kernels = on_cpu if report["backend"] == "cpu" else f"the {report['backend']} backend"
    say(f"{report['processor']}, {kernels}, torch {report['torch']}")
    say(f"Linear {rows} x {columns}, {report['bits_per_weight']:.2f} bits per weight")
    say()

    def row(batch: Report) -> list[str]:
        times, speedups = batch["milliseconds"], batch["speedup"]
        rivals = (
            f"{times[name]:.3f} ms ({speedups[name]:.2f}x)" if name in times else "not run"
            for name in ("bf16", "fp32")
        )
        read, ceiling = batch["weight_gb_per_second"], batch["ceiling_gb_per_second"]
        return [
            str(batch["tokens"]),
            f"{times['unweight']:.3f} ms",
            *rivals,
            f"{read:.1f} of {ceiling:.1f} GB/s",
            f"{batch['relative_error']:.1e}",
        ]

    headings = ("Batch", "Unweight", "torch BF16", "torch FP32", "Read, of ceiling", "Error")
    table(headings, map(row, report["batches"]))


def diagnosed(report: Report) -> None:
    say(f"cpu: the {report['cpu']} kernels run, as the best that this processor supports")
    if not report["gpus"]:
        say(f"No GPU: {report['no_gpu'] or 'the driver lists none'}")
    for gpu in report["gpus"]:
        outcome = f"the {gpu['backend']} backend runs" if gpu["backend"] else "no backend can run"
        card = f", {gpu['arch']}, driver {gpu['driver']}" if gpu["arch"] else ""
        say(f"{gpu['device']}: {gpu['name']}{card}: {outcome}")
        for reason in gpu["reasons"]:
            say(f"  {reason}")
    say(f"Kernel cache: {report['cache']}")


def compiled(report: Report) -> None:
    table(
        ("Kernel", "Threads", "Registers", "Shared bytes", "Spilled bytes"),
        ([str(value) for value in kernel.values()] for kernel in report["kernels"]),
    )
    say(f"Wrote their PTX and cubins to {report['output']}")
