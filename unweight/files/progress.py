"""How long work reports itself."""

from collections.abc import Callable, Iterable, Iterator

from unweight.codec.layout import Bytes

# Called with a label and a total in bytes when a stage starts. Its result is then called with the
# size of each piece that is done.
Advance = Callable[[int], None]
Progress = Callable[[str, int], Advance]


def silent(label: str, total_bytes: int) -> Advance:
    return lambda done_bytes: None


def counted(parts: Iterable[Bytes], advance: Advance) -> Iterator[Bytes]:
    for part in parts:
        yield part
        advance(part.size)
