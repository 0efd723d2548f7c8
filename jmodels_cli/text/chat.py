"""Turns a conversation into the tokens of a prompt."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from jmodels_cli.errors import JModelsError, check_text
from jmodels_cli.files.metadata import Metadata
from jmodels_cli.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jmodels_cli.text.template import ChatTemplate

Message = Mapping[str, Any]


class ChatFormat:
    def __init__(self, metadata: Metadata, tokenizer: Tokenizer) -> None:
        self._source = metadata.text("tokenizer.chat_template", "")
        self._tokenizer = tokenizer

    @property
    def available(self) -> bool:
        return bool(self._source)

    def encode(self, messages: Sequence[Message]) -> list[int]:
        """The conversation so far, and the opening of the assistant's turn."""
        if not self.available:
            raise JModelsError("the model has no chat template; give it a plain prompt")
        if not isinstance(messages, list | tuple) or not messages:
            raise JModelsError("messages must be a list with at least one message")
        spelling = self._tokenizer.vocabulary.spelling
        prompt = self._template.render(
            messages=[self._protected(_flattened(message)) for message in messages],
            add_generation_prompt=True,
            bos_token=spelling(self._tokenizer.bos),
            eos_token=spelling(self._tokenizer.eos),
            tools=None,
            documents=None,
        )
        return self._tokenizer.encode_rendered(prompt)

    @cached_property
    def _template(self) -> "ChatTemplate":
        """Compiled on first use, so a broken one does not stand in the way of a raw prompt."""
        from jmodels_cli.text.template import ChatTemplate

        return ChatTemplate(self._source)

    def _protected(self, value: object) -> object:
        if isinstance(value, str):
            return self._tokenizer.protect(check_text("a message", value))
        if isinstance(value, Mapping):
            return {self._protected(key): self._protected(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._protected(item) for item in value]
        return value


def _flattened(message: object) -> Message:
    """Joins content that comes in parts, so that no control token can be spelled across two."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise JModelsError("each message must be a dict with a 'role' and a 'content'")
    content = message.get("content")
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, Mapping) else None for part in content]
        content = "".join(check_text("the 'text' of a message's part", text) for text in texts)
    return {**message, "content": check_text("a message's 'content'", content)}
