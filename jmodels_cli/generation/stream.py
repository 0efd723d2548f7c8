"""The public face of a generation."""

from collections.abc import Iterator

from jmodels_cli.chat.replies import Part
from jmodels_cli.generation.generation import Generation
from jmodels_cli.generation.result import Result


class Stream(Iterator[str]):
    """The answer as it is generated. Nothing is computed until it is asked for."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation

    def __next__(self) -> str:
        while (part := next(self._generation.parts))[0] != "text":
            pass
        return part[1]

    def with_reasoning(self) -> Iterator[Part]:
        """The rest of the stream as pairs of "reasoning" or "text", and a piece of it."""
        return self._generation.parts

    def close(self) -> None:
        """Stops generating. `result` then covers what there was so far."""
        self._generation.parts.close()

    def abort(self) -> None:
        """From any thread: the stream soon ends for its reader, even in the middle of a prompt."""
        self._generation.abort()

    def result(self) -> Result:
        """Generates whatever is left, and describes the whole."""
        return self._generation.result()

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
