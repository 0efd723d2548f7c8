"""The `embed` and `rerank` commands."""

import json
import tracemalloc

import numpy as np
import pytest

from jmodels_cli import Model
from support import assert_refused, assert_same_bits, invoke
from tiny_encoders import LIMIT

LINES = ["the rain", "", "caf\xe9 \u2028 \u96e8\x0c", "la\rst"]


@pytest.fixture(scope="module")
def expected(tiny):
    with Model.load(tiny("bert")) as model:
        return model.embed(LINES)


def vectors(done):
    assert done.returncode == 0, done.stderr
    return np.array([json.loads(line) for line in done.stdout.splitlines()], np.float32)


@pytest.mark.parametrize(
    ("start", "end", "last", "encoding"),
    [
        ("", "\n", "\n", "utf-8"),
        ("\ufeff", "\r\n", "", "utf-8"),
        ("\ufeff", "\r\n", "\r\n", "utf-16-le"),
        ("", "\n", "\n \n\n", "utf-8"),
    ],
)
def test_every_way_in_and_out(tiny, expected, tmp_path, start, end, last, encoding):
    path, out = tmp_path / "lines.txt", tmp_path / "out.npy"
    path.write_bytes(data := (start + end.join(LINES) + last).encode(encoding))
    assert_same_bits(vectors(invoke("embed", tiny("bert"), *LINES)), expected)
    assert_same_bits(vectors(invoke("embed", tiny("bert"), stdin=data)), expected)
    assert invoke("embed", tiny("bert"), "-f", path, "-f", path, "--output", out).stdout == ""
    assert_same_bits(np.load(out), np.tile(expected, (2, 1)))


def test_a_long_line(tiny, tmp_path):
    path, out = tmp_path / "lines.txt", tmp_path / "out.npy"
    path.write_text("short\n" + "1" * 400 + "\nshort\n")
    out.write_text("earlier")
    words = "line 2 of", "403 tokens", f"is {LIMIT}", "truncate"
    assert_refused(invoke("embed", tiny("bert"), "-f", path), *words)
    assert_refused(invoke("embed", tiny("bert"), "-o", out, stdin=path.read_bytes()), *words)
    assert out.read_text() == "earlier" and len(list(tmp_path.iterdir())) == 2
    piped = invoke("embed", tiny("bert"), stdin=path.read_bytes())
    assert (piped.returncode, piped.stdout.count("\n")) == (1, 1)
    assert len(vectors(invoke("embed", tiny("bert"), "-f", path, "--truncate"))) == 3


@pytest.mark.parametrize(
    ("data", "cause"), [(b"", "no texts"), (b"\r\n \n", "no texts"), (b"a\nb\0\n", "line 2 of")]
)
def test_a_failure_leaves_the_output_as_it_was(tiny, tmp_path, data, cause):
    path, out = tmp_path / "lines.txt", tmp_path / "index.npy"
    path.write_bytes(data)
    out.write_text("earlier")
    assert_refused(invoke("embed", tiny("bert"), "-o", out, stdin=data), cause)
    assert_refused(invoke("embed", tiny("bert"), "-o", out, "-f", path), cause)
    assert_refused(invoke("embed", tiny("bert"), "-f", path), cause)
    assert out.read_text() == "earlier" and len(list(tmp_path.iterdir())) == 2


def test_memory_does_not_grow_with_the_file(tiny, tmp_path):
    def peak(count):
        (path := tmp_path / "lines.txt").write_text("a\n" * count)
        tracemalloc.start()
        try:
            invoke("embed", tiny("bert"), "-f", path, "-o", tmp_path / "out.npy")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # One run may pay for an import, or for the growth of one of Python's own tables.
    assert min(peak(3000), peak(3000)) < peak(300) + 2700 * 64 * 4 / 2


def test_rerank(tiny):
    with Model.load(path := tiny("bert-reranker")) as model:
        scores = model.rerank("rain", LINES).tolist()
    best, data = sorted([0, 2, 3], key=lambda index: -scores[index]), "\n".join(LINES).encode()
    assert json.loads(invoke("rerank", path, "rain", "--json", stdin=data).stdout) == [
        {"index": index, "score": scores[index], "text": LINES[index]} for index in best
    ]
    shown = invoke("rerank", path, "rain", stdin=data).stdout
    assert shown == "".join(f"{scores[index]:.4f}\t{LINES[index]}\n" for index in best)


def test_mistakes(tiny, tmp_path):
    bert = tiny("bert")
    for command in ["run", bert, "hi"], ["chat", bert], ["bench", bert], ["rerank", bert, "a"]:
        assert_refused(invoke(*command, stdin=b"a"), "makes embeddings, through embed")
    assert_refused(invoke("run", tiny(), "hi", "--draft", bert), "makes embeddings")
    assert_refused(invoke("embed", tiny(), "hi"), "generates text", "all-MiniLM")
    assert_refused(invoke("embed", bert, stdin=b"caf\xe9"), "line 1 of stdin is not UTF-8")
    assert_refused(invoke("embed", bert, "-f", tmp_path / "absent"), "cannot read")
    assert invoke("embed", bert, "a", "-o", tmp_path / "out.json").returncode == 2
    assert "jmodels embed, from the mean" in invoke("info", bert).stdout
