"""What a model's requests share: its scheduler, its prompt cache and its drafters."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager

from jmodels_cli.engine.batch import Segment
from jmodels_cli.engine.kv_cache import Sequence
from jmodels_cli.engine.native import Floats
from jmodels_cli.engine.program import Program
from jmodels_cli.errors import JModelsError
from jmodels_cli.generation.prompt_cache import PromptCache
from jmodels_cli.generation.scheduler import Request, Scheduler
from jmodels_cli.generation.speculation import Speculation


class Generator:
    """Computes logits from token ids, for any number of threads. It knows nothing of text."""

    def __init__(
        self,
        program: Program,
        prompt_cache: PromptCache | None = None,
        speculation: Speculation | None = None,
    ) -> None:
        self.device = program.device
        self.kv_layout = program.graph.cache
        self.scheduler = Scheduler(program)
        self.prompt_cache = prompt_cache
        self.speculation = speculation

    @property
    def program(self) -> Program:
        if self.scheduler.program is None:
            raise JModelsError("the model is closed")
        return self.scheduler.program

    def close(self) -> None:
        """Lets the weights go, even if some stream still refers to it."""
        self.scheduler.close()
        if self.prompt_cache:
            self.prompt_cache.close()
        if self.speculation:
            self.speculation.close()

    @contextmanager
    def request(self, most_tokens: int) -> Iterator[Request]:
        """Yields a request with an empty sequence, and takes back its promise of memory."""
        request = Request(Sequence(self.kv_layout), most_tokens)
        try:
            yield request
        finally:
            self.scheduler.release(request)

    def logits(self, tokens: list[int], wanted: list[int]) -> Iterator[Floats]:
        """Yields the logits that follow each wanted token. The indices ascend."""
        size = self.scheduler.batch_size
        with self.request(len(tokens)) as request:
            for start in range(0, len(tokens), size):
                share = wanted[bisect_left(wanted, start) : bisect_left(wanted, start + size)]
                rows = [at - start for at in share]
                segment = Segment("prompt", request.sequence, tokens[start : start + size], rows)
                yield from self.scheduler.run(request, segment)
