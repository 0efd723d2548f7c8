"""Turns the bytes of a file, a pipe or a request into text.

They are UTF-8, or UTF-16 if a byte order mark says so. The mark is dropped, CRLF becomes LF, and
nothing but LF ends a line. Each function takes the `name` by which an error calls the input.
"""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path
from typing import IO, Any, cast

from jmodels_cli.errors import JModelsError, well_formed_within

MAX_CHARACTERS = 1 << 26
CHUNK_BYTES = 1 << 16
LONGEST_MARK = 3

_MARK_BAD_BYTES = "jmodels.mark-bad-bytes"
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def decode(data: bytes, name: str) -> str:
    import webencodings  # Every command imports this module, and many read no text.

    text, _ = webencodings.decode(data, "utf-8", _MARK_BAD_BYTES)
    return checked(text, name).replace("\r\n", "\n")


def read(stream: IO[bytes], name: str, limit: int = MAX_CHARACTERS) -> str:
    """Reads a stream to its end, unless it has more than `limit` characters."""
    pieces = []
    size = 0
    for piece in _pieces(stream, name):
        pieces.append(piece)
        size += len(piece)
        _check_size(size, name, limit)
    return checked("".join(pieces), name).replace("\r\n", "\n")


def read_file(path: Path, limit: int = MAX_CHARACTERS) -> str:
    with reading(str(path)), path.open("rb") as file:
        return read(file, str(path), limit)


def lines(stream: IO[bytes], name: str, limit: int = MAX_CHARACTERS) -> Iterator[str]:
    """Yields each line without its end, as soon as it has arrived. `limit` is for one line."""
    for number, line in enumerate(unchecked_lines(stream, name, limit), 1):
        yield checked(line, name, number)


def unchecked_lines(stream: IO[bytes], name: str, limit: int = MAX_CHARACTERS) -> Iterator[str]:
    """Is `lines` for a reader that goes on after a bad line, and so calls `checked` itself. Bytes
    that are not UTF-8 stand in a line as the error handler `surrogateescape` writes them."""
    begun: list[str] = []
    size = 0
    for piece in _pieces(stream, name):
        for index, part in enumerate(piece.split("\n")):
            if index:
                yield "".join(begun).removesuffix("\r")
                begun = []
                size = 0
            begun.append(part)
            size += len(part)
            _check_size(size, f"a line of {name}", limit)
    if size:
        yield "".join(begun)


def checked(text: str, name: str, first_line: int = 1) -> str:
    """Refuses decoded text that came from a binary file, or from one in another encoding."""
    fault = "holds a NUL, so it is not text"
    at = text.find("\0")
    try:
        (text if at < 0 else text[:at]).encode()
    except UnicodeEncodeError as error:
        fault = "is not UTF-8 text"
        at = error.start
    if at >= 0:
        number = first_line + text.count("\n", 0, at)
        raise JModelsError(f"line {number} of {name} {fault}; save it as UTF-8")
    return text


def parse_json(text: str) -> Any:
    """Is `json.loads`, with U+FFFD for each half of a surrogate pair that a string spells."""
    value = json.loads(text)
    return well_formed_within(value) if _ESCAPED_SURROGATE.search(text) else value


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Names the input in the error, if it cannot be opened or read."""
    try:
        yield
    except OSError as error:
        raise JModelsError(f"cannot read {name}: {error.strerror or error}") from None


def _pieces(stream: IO[bytes], name: str) -> Iterator[str]:
    """Decodes what a buffered stream has, without waiting for more."""
    import webencodings

    decoder = webencodings.IncrementalDecoder("utf-8", _MARK_BAD_BYTES)
    size = 0
    with reading(name):
        while chunk := cast(BufferedIOBase, stream).read1(CHUNK_BYTES):
            size += len(chunk)
            # The decoder would hold back a first line that is shorter than a byte order mark.
            yield decoder.decode(chunk, final=size < LONGEST_MARK and chunk.endswith(b"\n"))
    yield decoder.decode(b"", final=True)


def _check_size(size: int, name: str, limit: int) -> None:
    if size > limit:
        raise JModelsError(f"{name} is longer than the limit of {limit} characters")


def _mark_bad_bytes(error: UnicodeError) -> tuple[str, int]:
    """Leaves a surrogate for each bad byte, so that the lines before it are still read, and
    `checked` can name its line. Half of a pair in UTF-16 is text that was cut, and no fault."""
    assert isinstance(error, UnicodeDecodeError)
    bad = error.object[error.start : error.end]
    if error.encoding != "utf-8" and len(bad) == 2:
        return "\ufffd", error.end
    return "".join(chr(0xDC00 + byte) for byte in bad), error.end


codecs.register_error(_MARK_BAD_BYTES, _mark_bad_bytes)
