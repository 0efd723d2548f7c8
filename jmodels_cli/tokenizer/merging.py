"""The merge loop that SentencePiece and byte-level BPE share."""

from collections.abc import Callable
from heapq import heapify, heappop, heappush


def merge(symbols: list[bytes], rank_of: Callable[[bytes, bytes], float | None]) -> list[bytes]:
    """Joins neighbours, lowest rank first and leftmost among equals, until no pair has a rank.

    A heap over a linked list keeps this near-linear on a megabyte of one letter.
    """
    end = len(symbols)
    before, after = list(range(-1, end)), list(range(1, end + 1))
    heap = [
        (rank, left, len(symbols[left]) + len(symbols[left + 1]))
        for left in range(end - 1)
        if (rank := rank_of(symbols[left], symbols[left + 1])) is not None
    ]
    heapify(heap)
    while heap:
        _, left, size = heappop(heap)
        right = after[left]
        # Symbols only grow or vanish, so an entry is current if its size still adds up.
        if not symbols[left] or right == end or len(symbols[left]) + len(symbols[right]) != size:
            continue
        symbols[left] += symbols[right]
        symbols[right] = b""
        after[left] = after[right]
        before[after[right]] = left
        for first, second in (before[left], left), (left, after[left]):
            if first >= 0 and second < end:
                rank = rank_of(symbols[first], symbols[second])
                if rank is not None:
                    heappush(heap, (rank, first, len(symbols[first]) + len(symbols[second])))
    return [symbol for symbol in symbols if symbol]
