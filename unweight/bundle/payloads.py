"""A bundle's BF16 matrices in palette form: mapped if they are stored so, and else recoded."""

from collections.abc import Iterator

from unweight import _native
from unweight.bundle.files import InputFile
from unweight.bundle.reader import Bundle, Piece
from unweight.bundle.roles import MANIFEST_NAME
from unweight.codec import palette
from unweight.codec.layout import Bytes, reserve
from unweight.codec.workers import ordered_map
from unweight.errors import CorruptBundle


class StoredMatrix:
    """The chunks of one matrix, which may be an expert in a stack."""

    def __init__(self, bundle: Bundle, pieces: list[Piece], columns: int) -> None:
        self._bundle, self._pieces, self._columns = bundle, pieces, columns
        self._sizes = [piece.chunk.source_bytes for piece in pieces]
        self.source_bytes = sum(self._sizes)
        self.is_palette = all(piece.chunk.encoding == "palette" for piece in pieces)

    def read(self, to_keep: bool) -> Bytes:
        """One that is not `to_keep` is never mapped, as its pages would stay with the process."""
        if not self.is_palette:
            return palette.join_payload(self._recode(), self._sizes, self._columns)
        container, start, size = self._extent()
        payload = self.map_unchecked() if to_keep else container.read(start, size, reserve(size))
        self.check(payload)
        return payload

    def map_unchecked(self) -> Bytes:
        """It touches no page. Nothing may use the result before `check` has passed it."""
        container, start, size = self._extent()
        return container.map(start, size)

    def check(self, payload: Bytes) -> None:
        def check_chunk(piece: Piece) -> None:
            stored = payload[piece.offset - self._pieces[0].offset :][: piece.chunk.stored_bytes]
            with piece.named_errors():
                piece.chunk.check(stored)
                if _native.palette_columns(stored, piece.chunk.source_bytes) != self._columns:
                    raise _native.FormatError("has the wrong number of columns")

        # Starting threads costs as much as checking a few chunks.
        threads = self._bundle.threads if len(self._pieces) > 16 else 1
        list(ordered_map(check_chunk, self._pieces, threads))

    def _extent(self) -> tuple[InputFile, int, int]:
        first = self._pieces[0]
        return first.container, first.offset, sum(p.chunk.stored_bytes for p in self._pieces)

    def _recode(self) -> Iterator[Bytes]:
        """Each palette chunk is valid until the next is asked for, as its buffer is used again."""
        limit, spare = _native.MAX_CHUNK_SOURCE_BYTES, self._bundle.spare_buffers
        most_bytes = max(palette.size_range(size, self._columns)[1] for size in self._sizes)
        buffer_bytes = limit + max(limit, most_bytes)

        def take_buffer() -> Bytes:
            return (
                spare.pop() if spare and spare[-1].size >= buffer_bytes else reserve(buffer_bytes)
            )

        def recode(job: tuple[Piece, Bytes]) -> tuple[Bytes, Bytes]:
            piece, buffer = job
            dense = piece.decode(buffer[: piece.chunk.source_bytes], buffer[limit:])
            return palette.encode_rows(dense, self._columns, buffer[limit:]), buffer

        jobs = ((piece, take_buffer()) for piece in self._pieces)
        for chunk, buffer in ordered_map(recode, jobs, self._bundle.threads):
            yield chunk
            spare.append(buffer)


def stored_matrices(
    bundle: Bundle, blob: int, label: str, rows: int, columns: int
) -> list[StoredMatrix] | None:
    """The matrices of that shape in a blob, or None if a chunk holds parts of two."""
    bundle.check_size(blob, label)
    matrices, pieces, size = [], [], 0
    for piece in bundle.pieces(blob, label):
        if piece.chunk.source_bytes % (2 * columns):
            raise CorruptBundle(f"{bundle.folder / MANIFEST_NAME}: cuts {label} inside a row")
        pieces.append(piece)
        size += piece.chunk.source_bytes
        if size == 2 * rows * columns:
            matrices.append(StoredMatrix(bundle, pieces, columns))
            pieces, size = [], 0
    return None if pieces else matrices
