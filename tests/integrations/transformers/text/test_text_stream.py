import pytest

from unweight.integrations.transformers.text.text_stream import Special, TextStream

from chat_models import tiny_tokenizer


def stream(text, *stops):
    """The pieces that are written, and whether a stop text ended them."""
    tokenizer, pieces = tiny_tokenizer(special=["<sep>"]), []
    stream = TextStream(tokenizer, pieces.append, stops)
    for token in tokenizer.encode(text):
        if not stream.has_stopped:
            stream.add(token)
    stream.finish()
    return pieces, stream.has_stopped


def test_text_is_streamed_in_whole_characters_and_without_its_stop():
    assert stream("é EN日END", "END") == (["é", " ", "EN日"], True)
    assert stream("é EN", "END") == (["é", " ", "EN"], False)


@pytest.mark.parametrize("stops", [(), ("abz",)])
def test_a_special_token_is_a_piece_of_its_own(stops):
    pieces, _ = stream("a<sep><sep>b", *stops)
    assert pieces == ["a", "<sep>", "<sep>", "b"]
    assert [type(piece) for piece in pieces] == [str, Special, Special, str]


@pytest.mark.parametrize(
    ("stops", "expected"),
    [
        (["<sep>"], "ab"),
        (["b<sep>"], "a"),
        (["<sep>c"], "ab"),
        (["bc"], "a"),  # As the reader sees it.
        (["c", "ab<sep>cz"], "ab<sep>"),
        (["c", "b<sep>c"], "a"),
        *(([part], None) for part in ("sep", "<", ">c", "b<", "<sep>d")),
    ],
)
def test_a_stop_text_matches_a_special_token_whole_or_not_at_all(stops, expected):
    pieces, has_stopped = stream("ab<sep>cd", *stops)
    assert ("".join(pieces), has_stopped) == (expected or "ab<sep>cd", bool(expected))
