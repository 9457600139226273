"""A bundle's BF16 matrices in palette form: mapped if they are stored so, and else recoded."""

from collections.abc import Iterable, Iterator, Sequence

from unweight import _native
from unweight._native import MAX_CHUNK_SOURCE_BYTES
from unweight.bundle.chunks import StoredChunk
from unweight.bundle.reader import Bundle
from unweight.codec import palette
from unweight.codec.layout import Bytes, reserve
from unweight.codec.workers import ordered_map
from unweight.errors import CorruptBundle
from unweight.files.progress import transfer_bar
from unweight.files.storage import File, FileRange

# Matrices that are read together share memory in groups of this much, so that it has huge pages.
GROUP_SOURCE_BYTES = 32 << 20


class StoredMatrix:
    """The chunks of one matrix, which may be an expert in a stack."""

    def __init__(self, bundle: Bundle, chunks: list[StoredChunk], columns: int) -> None:
        self._bundle, self._chunks, self._columns = bundle, chunks, columns
        self._sizes = [stored.chunk.source_bytes for stored in chunks]
        self.source_bytes = sum(self._sizes)
        self.is_palette = all(stored.chunk.encoding == "palette" for stored in chunks)
        self._read_ahead: Bytes | None = None

    def read(self, to_keep: bool) -> Bytes:
        """Read the palette payload. It is mapped only `to_keep`, as mapped pages stay resident."""
        if self._read_ahead is not None:
            return self._read_ahead
        if not self.is_palette:
            return palette.join_payload(self._recode(), self._sizes, self._columns)
        container, start, size = self._extent()
        payload = self.map_unchecked() if to_keep else container.read(start, size, reserve(size))
        self.check(payload)
        return payload

    def map_unchecked(self) -> Bytes:
        """Map the payload without touching a page. It must pass `check` before it is used."""
        container, start, size = self._extent()
        return container.map(start, size)

    def check(self, payload: Bytes) -> None:
        def check_chunk(stored: StoredChunk) -> None:
            data = payload[stored.offset - self._chunks[0].offset :][: stored.chunk.stored_bytes]
            with stored.named_errors():
                stored.chunk.check(data)
                if _native.palette_columns(data, stored.chunk.source_bytes) != self._columns:
                    raise _native.FormatError("has the wrong number of columns")

        # Starting threads costs as much as checking a few chunks.
        threads = self._bundle.threads if len(self._chunks) > 16 else 1
        list(ordered_map(check_chunk, self._chunks, threads))

    def _extent(self) -> tuple[File, int, int]:
        first = self._chunks[0]
        return first.container, first.offset, sum(c.chunk.stored_bytes for c in self._chunks)

    def _size_ranges(self) -> list[tuple[int, int]]:
        return [palette.size_range(size, self._columns) for size in self._sizes]

    def _recode_chunk(self, stored: StoredChunk, scratch: Bytes, out: Bytes) -> Bytes:
        """Recode a chunk into `out`, which may be the second half of the two-chunk `scratch`."""
        dense = stored.decode(
            scratch[: stored.chunk.source_bytes], scratch[MAX_CHUNK_SOURCE_BYTES:]
        )
        return palette.encode_rows(dense, self._columns, out)

    def _recode(self) -> Iterator[Bytes]:
        """Yield the palette chunks. Each is valid until the next, as its buffer is used again."""
        limit, spare = MAX_CHUNK_SOURCE_BYTES, self._bundle.spare_buffers
        buffer_bytes = limit + max(limit, *(most for _, most in self._size_ranges()))

        def take_buffer() -> Bytes:
            return (
                spare.pop() if spare and spare[-1].size >= buffer_bytes else reserve(buffer_bytes)
            )

        def recode(job: tuple[StoredChunk, Bytes]) -> tuple[Bytes, Bytes]:
            stored, buffer = job
            return self._recode_chunk(stored, buffer, buffer[limit:]), buffer

        jobs = ((stored, take_buffer()) for stored in self._chunks)
        for chunk, buffer in ordered_map(recode, jobs, self._bundle.threads):
            yield chunk
            spare.append(buffer)


def _expect(matrices: Sequence[StoredMatrix]) -> None:
    """Announce the order in which matrices of one bundle will be read."""
    chunks = (stored for matrix in matrices for stored in matrix._chunks)
    if matrices:
        matrices[0]._bundle.storage.expect(_ranges(chunks), transfer_bar)


def _ranges(chunks: Iterable[StoredChunk]) -> Iterator[FileRange]:
    for stored in chunks:
        if term := stored.prediction and stored.prediction.term:
            yield term.container, term.offset, term.entry.stored_bytes
        yield stored.container, stored.offset, stored.chunk.stored_bytes


def read_ahead(
    matrices: Iterable[StoredMatrix], threads: int | None, others: Iterable[StoredMatrix] = ()
) -> None:
    """Do the reading of matrices that will all be kept. Alone, a small one cannot fill threads.

    `others` are those that will be read afterwards, in order.
    """
    groups: list[list[StoredMatrix]] = []
    size = GROUP_SOURCE_BYTES
    for matrix in sorted(matrices, key=lambda matrix: -matrix.source_bytes):
        if size >= GROUP_SOURCE_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(matrix)
        size += matrix.source_bytes
    _expect([*(matrix for group in groups for matrix in group), *others])
    list(ordered_map(_read_group, groups, threads, max_ahead=len(groups)))


def _read_group(group: list[StoredMatrix]) -> None:
    buffer = palette.buffer_for([r for m in group if not m.is_palette for r in m._size_ranges()])
    scratch = reserve(2 * MAX_CHUNK_SOURCE_BYTES)
    for matrix in group:
        if matrix.is_palette:
            matrix._read_ahead = matrix.read(to_keep=True)
            continue
        end = 0
        for stored in matrix._chunks:
            end += matrix._recode_chunk(stored, scratch, buffer[end:]).size
        matrix._read_ahead, buffer = buffer[:end], buffer[end:]


def stored_matrices(
    bundle: Bundle, blob: int, label: str, rows: int, columns: int
) -> list[StoredMatrix] | None:
    """The matrices of that shape in a blob, or None if a chunk holds parts of two."""
    bundle.check_size(blob, label)
    matrices, chunks, size = [], [], 0
    for stored in bundle.chunks(blob, label):
        if stored.chunk.source_bytes % (2 * columns):
            raise CorruptBundle(f"cuts {label} inside a row", path=bundle.manifest_path)
        chunks.append(stored)
        size += stored.chunk.source_bytes
        if size == 2 * rows * columns:
            matrices.append(StoredMatrix(bundle, chunks, columns))
            chunks, size = [], 0
    return None if chunks else matrices
