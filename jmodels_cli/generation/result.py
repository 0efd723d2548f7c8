"""What a finished generation gives."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from jmodels_cli.chat.tools import ToolCall

FinishReason = Literal["stop", "length", "abort"]


class LogProbability(TypedDict):
    token_id: int
    logprob: float


class TokenLogProbabilities(LogProbability):
    top_logprobs: list[LogProbability]  # The likeliest comes first.


@dataclass(frozen=True)
class Result:
    """A finished generation: the fields of `jmodels run --json`."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int
    load_s: float
    prefill_tokens_per_s: float | None
    decode_tokens_per_s: float | None
    isa: str
    threads: int
    seed: int | None
    text_sha256: str
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[TokenLogProbabilities] | None = None
    prompt_logprobs: list[TokenLogProbabilities] | None = None
    choice_probabilities: dict[str, float] | None = None
    drafted_tokens: int = 0
    acceptance_rate: float | None = None
    sketched_tokens: int = 0
    sketch_acceptance_rate: float | None = None
    encode_s: float = 0  # This part of the prefill went on encoding pictures.

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to add to a conversation."""
        extras = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.text} | {k: v for k, v in extras.items() if v}
