"""Pictures within a prompt: from their places in a conversation to rows among its tokens.

While messages are reshaped and rendered, a picture is a mark in their text. Like the tokenizer's
escapes, a mark starts with a lone surrogate, which no user's text can hold.
"""

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.files.pictures import Picture, Size
from jmodels_cli.tokenizer import Tokenizer, counting_limit, too_long

PICTURE_ROW = -1  # Among a prompt's tokens, it stands for a row that an encoder gives.
MARK = re.compile("\ud801([0-9]{3})")


def mark(index: int) -> str:
    return f"\ud801{index:03}"


@dataclass(frozen=True)
class Tile:
    """A part of a picture that is encoded by itself."""

    sizes: tuple[Size, ...]  # The picture is resized to each of these in turn.
    left: int  # This and the rest count tokens.
    top: int
    columns: int
    rows: int

    @property
    def tokens(self) -> int:
        return self.columns * self.rows


@dataclass(frozen=True)
class Run:
    """Some of a tile's tokens, with no text between them."""

    tile: Tile
    first: int
    count: int


@dataclass(frozen=True)
class Layout:
    """What a picture becomes: runs of rows, and the text around them. It ends in text."""

    picture: Picture
    key: bytes  # It stands for the pixels, the projector and the options.
    pieces: Sequence[str | Run]


LayOut = Callable[[Picture], Layout]


@dataclass(frozen=True)
class Placed:
    layout: Layout
    runs: list[tuple[int, Run]]  # Each comes with its first slot.

    @property
    def slots(self) -> range:
        """They include the token that closes the picture."""
        start, last = self.runs[-1]
        return range(self.runs[0][0], start + last.count + 1)

    def keys(self) -> NDArray[np.int32]:
        """Returns a number below zero for each slot. One has too few bits to tell pictures apart,
        so a cached prefix never ends among them."""
        bits = hashlib.shake_256(self.layout.key).digest(4 * len(self.slots))
        keys: NDArray[np.int32] = np.frombuffer(bits, "<i4") | np.int32(-(1 << 31))
        return keys


def encode_marked(
    text: str, layouts: Sequence[Layout], tokenizer: Tokenizer, ctx_size: int | None
) -> tuple[list[int], tuple[Placed, ...]]:
    """Encodes a rendered prompt. A picture's own text joins its neighbours' before it is split."""
    tokens: list[int] = []
    placed: list[Placed] = []
    pending, *rest = MARK.split(text)
    for index, after in zip(rest[::2], rest[1::2], strict=True):
        if int(index) >= len(layouts):  # A template has made the mark up.
            continue
        placed.append(Placed(layouts[int(index)], []))
        for piece in placed[-1].layout.pieces:
            if isinstance(piece, str):
                pending += piece
                continue
            tokens += tokenizer.encode_rendered(pending, ctx_size, bos=not tokens)
            placed[-1].runs.append((len(tokens), piece))
            tokens += [PICTURE_ROW] * piece.count
            pending = ""
        pending += after
        if ctx_size and len(tokens) > (most := counting_limit(ctx_size)):
            raise too_long(f"more than {most}", ctx_size)
    return tokens + tokenizer.encode_rendered(pending, ctx_size, bos=not tokens), tuple(placed)


def as_parts(text: str) -> list[dict[str, str]]:
    """Returns a marked text in the form that transformers gives to templates."""
    return [
        {"type": "image"} if index % 2 else {"type": "text", "text": piece}
        for index, piece in enumerate(MARK.split(text))
        if piece
    ]
