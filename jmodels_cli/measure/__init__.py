"""What `bench`, `verify`, `perplexity` and `info` find out about a model."""


def fixed_tokens(count: int, vocabulary_size: int) -> list[int]:
    """Returns ids that are scattered over the vocabulary, and the same on every machine."""
    return [(index + 1) * 2654435761 % (1 << 32) * vocabulary_size >> 32 for index in range(count)]
