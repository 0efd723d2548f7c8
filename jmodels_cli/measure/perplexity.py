"""Perplexity by llama-perplexity's method, and how far one model is from another."""

import math
import statistics
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

from jmodels_cli.engine.softmax import Distribution
from jmodels_cli.errors import JModelsError
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.generation.generator import Generator
from jmodels_cli.generation.load_options import LoadOptions
from jmodels_cli.generation.loaded_model import ModelWeights
from jmodels_cli.reporting import progress
from jmodels_cli.tokenizer import Tokenizer

SMALLEST_WINDOW = 4


@dataclass
class _Scores:
    """Each list has one entry for each scored token."""

    losses: list[float] = field(default_factory=list)
    reference_losses: list[float] = field(default_factory=list)
    divergences: list[float] = field(default_factory=list)
    agreements: list[bool] = field(default_factory=list)

    def add(self, token: int, ours: Distribution, reference: Distribution | None = None) -> None:
        self.losses.append(-ours.log_probability(token))
        if reference:
            self.reference_losses.append(-reference.log_probability(token))
            self.divergences.append(ours.divergence_from(reference))
            self.agreements.append(bool(ours.logits.argmax() == reference.logits.argmax()))

    def report(self) -> dict[str, Any]:
        count = len(self.losses)
        perplexity = _perplexity(self.losses)
        spread = statistics.stdev(self.losses) / math.sqrt(count) if count > 1 else 0
        report = {"perplexity": perplexity, "standard_error": perplexity * spread, "tokens": count}
        if self.divergences:
            report["against_perplexity"] = _perplexity(self.reference_losses)
            report["kl_divergence"] = statistics.fmean(self.divergences)
            report["top_token_agreement"] = statistics.fmean(self.agreements)
        return report


def perplexity(
    models: list[tuple[GGUFFile, LoadOptions]], text: str, chunks: int | None
) -> dict[str, Any]:
    """`models` are a file with its options, and then perhaps a reference's.

    The text is cut into windows of the context's size, each run from an empty context and scored on
    its second half.
    """
    _, chosen = models[0]
    window = chosen.ctx_size or 0
    tokenizer, *others = (Tokenizer(file.metadata) for file, _ in models)
    if any(other.vocabulary.pieces != tokenizer.vocabulary.pieces for other in others):
        raise JModelsError("--against needs a model with the same vocabulary")
    tokens = tokenizer.encode(text)
    bos = tokenizer.encode("")
    if window < SMALLEST_WINDOW:
        raise JModelsError(f"--ctx-size must be {SMALLEST_WINDOW} or more")
    if len(tokens) < window:
        raise JModelsError(
            f"the text has {len(tokens)} tokens, and one window needs {window}; lower --ctx-size"
        )
    starts = range(0, len(tokens) - window + 1, window)[:chunks]
    scores = _Scores()
    with ExitStack() as stack:
        device = stack.enter_context(closing(chosen.new_device()))
        loaded = []
        for file, options in models:
            weights = ModelWeights.load(file, options, device, needs_tokens=window)
            weights.network.check_tokenizer(tokenizer)
            loaded.append(Generator(weights.program(device)))
        advance = stack.enter_context(progress("scoring", len(starts), "window"))
        for start in starts:
            chunk = bos + tokens[start + len(bos) : start + window]
            predictions = (_predict(model, chunk, len(tokenizer.vocabulary)) for model in loaded)
            for token, *guesses in zip(chunk[window // 2 + 1 :], *predictions, strict=True):
                scores.add(token, *guesses)
            advance(1)
    return scores.report() | {"chunks": len(starts), "ctx_size": window}


def _predict(model: Generator, chunk: list[int], vocabulary_size: int) -> Iterator[Distribution]:
    for logits in model.logits(chunk[:-1], list(range(len(chunk) // 2, len(chunk) - 1))):
        yield Distribution(model.device.kernels, logits[:vocabulary_size])


def _perplexity(losses: list[float]) -> float:
    return math.exp(min(statistics.fmean(losses), 700))  # A larger power would overflow.
