"""Whether a prompt fits."""

from dataclasses import dataclass

from jmodels_cli.errors import JModelsError

# Past both of these, a text is refused without the time and memory that counting its tokens takes.
ALWAYS_COUNTED_CHARACTERS = 1 << 21
CHARACTERS_PER_TOKEN = 32


class ContextError(JModelsError):
    """A prompt is too long."""


@dataclass(frozen=True)
class Context:
    size: int  # in tokens

    def check_characters(self, count: int) -> None:
        if count > max(ALWAYS_COUNTED_CHARACTERS, CHARACTERS_PER_TOKEN * self.size):
            raise ContextError(
                f"the prompt has {count} characters, which does not fit a context of "
                f"{self.size} tokens"
            )

    def room_after(self, tokens: list[int], needs_reply: bool = True) -> int:
        if not tokens:
            raise JModelsError("the prompt is empty")
        if len(tokens) + needs_reply > self.size:
            raise ContextError(
                f"the prompt has {len(tokens)} tokens, which does not fit a context of "
                f"{self.size}{' with room for a reply' * needs_reply}"
            )
        return self.size - len(tokens)
