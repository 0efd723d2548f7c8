"""Text reads the same however it was saved, and however a pipe cuts it up."""

import codecs
import io
import json
import random

import pytest

from jmodels_cli.errors import JModelsError, check_text
from jmodels_cli.system import text

MARKS = {
    "utf-8": codecs.BOM_UTF8,
    "utf-16-le": codecs.BOM_UTF16_LE,
    "utf-16-be": codecs.BOM_UTF16_BE,
}


class Pipe:
    def __init__(self, chunks):
        self.unread = list(chunks)

    def read1(self, _):
        return self.unread.pop(0) if self.unread else b""


def cut_up(data, rng):
    chunks = []
    while data:
        size = rng.randint(1, 5)
        chunks.append(data[:size])
        data = data[size:]
    return Pipe(chunks)


def test_encodings_line_ends_and_chunks_change_nothing():
    rng = random.Random(0)
    # In UTF-16, the last two have the bytes of LF and CR.
    parts = ["a", "é", "😀", " ", "\rx", "\f", "\v", "\x1c", "\x85", "\u2028", "\u0a0a", "\u0d0a"]
    for _ in range(500):
        rows = ["".join(rng.choices(parts, k=rng.randrange(4))) for _ in range(rng.randrange(4))]
        clean = "".join(f"{row}\n" for row in rows)
        if rng.random() < 0.5:
            rows.append("z")
            clean += "z"
        saved = clean.replace("\n", rng.choice(["\n", "\r\n"]))
        for data in [saved.encode(), *(mark + saved.encode(e) for e, mark in MARKS.items())]:
            assert text.decode(data, "x") == clean
            assert text.read(cut_up(data, rng), "x") == clean
            assert list(text.lines(cut_up(data, rng), "x")) == rows


@pytest.mark.parametrize("first", [b"a\n", b"a\r\n", "\ufeffa\r\n".encode("utf-16-le")])
def test_a_line_does_not_wait_for_the_next(first):
    pipe = Pipe([first, b"later"])
    assert next(text.lines(pipe, "x")) == "a"
    assert pipe.unread == [b"later"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a\nb\0c\n\xff", "line 2 of x holds a NUL"),
        (b"a\ncaf\xe9\n\0", "line 2 of x is not UTF-8"),
        (b"a\n\xf0\x9f", "line 2 of x is not UTF-8"),
        ("a\nb".encode("utf-16") + b"c", "line 2 of x is not UTF-8"),
        ("a\nb\0".encode("utf-16"), "line 2 of x holds a NUL"),
    ],
)
def test_what_is_not_text_is_refused_at_its_line(data, message):
    with pytest.raises(JModelsError, match=message):
        text.decode(data, "x")
    with pytest.raises(JModelsError, match=message):
        text.read(io.BytesIO(data), "x")
    lines = text.lines(io.BytesIO(data), "x")
    assert next(lines) == "a"
    with pytest.raises(JModelsError, match=message):
        next(lines)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
def test_other_wide_encodings_are_not_misread(encoding):
    with pytest.raises(JModelsError, match="line 1 of x holds a NUL"):
        text.decode("ab".encode(encoding), "x")


def test_unchecked_lines_keep_their_bytes():
    lines = text.unchecked_lines(io.BytesIO(b"caf\xe9\r\n\0\nb"), "x")
    assert [line.encode(errors="surrogateescape") for line in lines] == [b"caf\xe9", b"\0", b"b"]


def test_limits():
    assert list(text.lines(io.BytesIO(b"abc\n" * 3), "x", 3)) == ["abc"] * 3
    pipe = Pipe([b"ab"] * 9)
    with pytest.raises(JModelsError, match="a line of x is longer than the limit of 3"):
        next(text.lines(pipe, "x", 3))
    with pytest.raises(JModelsError, match="x is longer than the limit of 3"):
        text.read(pipe, "x", 3)
    assert pipe.unread


def test_half_an_emoji_is_replaced():
    cut = "cut \ud83d, \ude00 and \ud83d\ude00\ud83d"
    mended = "cut \ufffd, \ufffd and 😀\ufffd"
    assert check_text("x", cut) == mended
    assert text.decode(cut.encode("utf-16", "surrogatepass"), "x") == mended
    value = text.parse_json(json.dumps({cut: [cut, "\\ud83d", 2**70, 0.1]}))
    assert value == {mended: [mended, "\\ud83d", 2**70, 0.1]}
