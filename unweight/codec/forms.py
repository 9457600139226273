"""The forms in which a compressed matrix stays in memory."""

from typing import NamedTuple

from unweight import _native


class ResidentForm(NamedTuple):
    id: _native.Form
    pipelines: tuple[str, ...]  # The ways to multiply from it. The default comes first.
    needs_decoding: bool  # Whether a GPU's matmul needs a decoder to run before it.
    expected_bits: float  # For placing weights before they are packed: a little over the usual.


RESIDENT_FORMS = {
    "palette": ResidentForm(_native.Form.PALETTE, ("direct", "full"), False, 12.3),
    "huffman": ResidentForm(_native.Form.HUFFMAN, ("transcode", "exponent", "full"), True, 11.0),
}
