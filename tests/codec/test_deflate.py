import numpy as np
import pytest

from unweight._native import FormatError
from unweight.codec import deflate, reference
from unweight.codec.chunks import encode_chunk
from unweight.codec.layout import Layout

TEXT = np.frombuffer(b"".join(b'"layers.%d.weight",' % i for i in range(500)), np.uint8)


def test_text_shrinks_and_comes_back():
    chunk, stored = encode_chunk(TEXT, Layout(), ["deflate"])
    assert chunk.encoding == "deflate" and stored.size % 64 == 0 and stored.size < TEXT.size / 6
    chunk.decode(stored, out := np.empty_like(TEXT))
    assert out.tobytes() == reference.decode_chunk("deflate", stored.tobytes(), TEXT.size)
    assert np.array_equal(out, TEXT)


@pytest.mark.parametrize(
    ("damage", "size"),
    [(np.copy, 9), (np.copy, TEXT.size + 1), (lambda s: s[:-64], TEXT.size), (lambda s: s | 6, 9)],
)
def test_a_wrong_stream_is_refused(damage, size):
    with pytest.raises(FormatError):
        deflate.decode(damage(deflate.encode(TEXT, Layout())), np.empty(size, np.uint8))
