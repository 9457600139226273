"""How long work reports itself."""

import sys
from collections.abc import Callable, Iterable, Iterator

from unweight.codec.layout import Bytes

# Called with a label and a total in bytes when a stage starts. Its result is then called with the
# size of each piece that is done.
Advance = Callable[[int], None]
Progress = Callable[[str, int], Advance]

BAR_DELAY_SECONDS = 1


def silent(label: str, total_bytes: int) -> Advance:
    return lambda done_bytes: None


def transfer_bar(label: str, total_bytes: int) -> Advance:
    """A bar on a terminal, for a transfer that has lasted a while. The Hub's switch hides it."""
    if not (sys.stderr and sys.stderr.isatty()):
        return silent(label, total_bytes)
    from huggingface_hub.utils.tqdm import tqdm

    bar = tqdm(  # type: ignore[no-untyped-call]
        desc=label,
        total=total_bytes,
        unit="B",
        unit_scale=True,
        delay=BAR_DELAY_SECONDS,
        leave=False,
    )

    def advance(done_bytes: int) -> None:
        bar.update(done_bytes)
        if bar.n >= total_bytes:
            bar.close()

    return advance


def counted(parts: Iterable[Bytes], advance: Advance) -> Iterator[Bytes]:
    for part in parts:
        yield part
        advance(part.size)
