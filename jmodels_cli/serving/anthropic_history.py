"""The messages and tools of a request to Anthropic's API, in the form of OpenAI's chats."""

import json
from collections.abc import Sequence
from functools import partial

from jmodels_cli.chat.messages import Message, text_part
from jmodels_cli.chat.tools import ToolChoice
from jmodels_cli.files.pictures import Picture
from jmodels_cli.serving import history
from jmodels_cli.serving.job import function_tool, tool_call
from jmodels_cli.serving.protocol import Fields, Json

# Claude Code starts its system prompt with this line, which differs in every conversation.
BILLING_HEADER = "x-anthropic-billing-header:"
# A block of one of these types is in its place only in a message of that role.
OWN_ROLES = {"tool_use": "assistant", "thinking": "assistant", "tool_result": "user"}


class Conversation:
    """A deferred tool stays out of the prompt until a block names it, and is described there."""

    def __init__(self, fields: Fields, attachments: history.Attachments) -> None:
        self._attachments = attachments
        self.tools: list[Json] = []
        self._deferred: dict[str, Json] = {}
        self._loaded: dict[str, Json] = {}
        self._read_tools(fields.each("tools"))
        self.messages: list[Message] = []
        if system := self._system(fields):
            self.messages.append({"role": "system", "content": system})
        if not (entries := fields.each("messages")):
            raise fields.error("messages", "must be a list with at least one message")
        for entry in entries:
            self._read_message(entry, is_last=entry is entries[-1])

    @property
    def loaded_tools(self) -> list[Json]:
        return list(self._loaded.values())

    def tool_choice(self, choice: Fields) -> ToolChoice:
        kind: str = choice.choice("type", "auto", "any", "tool", "none")
        if kind != "tool":
            return "required" if kind == "any" else kind
        name = choice.text("name")
        if name in self._deferred and name not in self._loaded:
            self.tools.append(self._deferred[name])
        return {"type": "function", "function": {"name": name}}

    def _read_tools(self, entries: Sequence[Fields]) -> None:
        has_hosted_search = False
        for entry in entries:
            kind = entry.text("type", "custom")
            if kind.startswith("tool_search_tool_"):
                has_hosted_search = True
                continue
            if kind != "custom":
                raise entry.error("type", 'can only be "custom" here')
            tool = _tool(entry)
            if entry.flag("defer_loading", False):
                self._deferred[tool["function"]["name"]] = tool
            else:
                self.tools.append(tool)
        if has_hosted_search:  # Nothing here runs that search, so the model gets all at once.
            self.tools += self._deferred.values()
            self._deferred.clear()

    def _system(self, fields: Fields) -> str:
        texts = []
        for block in _blocks(fields, "system"):
            block.choice("type", "text")
            text = block.text("text")
            if not text.startswith(BILLING_HEADER):
                texts.append(text)
            elif rest := text.partition("\n")[2].strip("\n"):
                texts.append(rest)
        return "\n".join(texts)

    def _read_message(self, entry: Fields, is_last: bool) -> None:
        role = entry.choice("role", "user", "assistant", "system")
        parts: list[history.Part] = []
        thoughts: list[str] = []
        calls: list[Json] = []
        has_results = False
        for block in _blocks(entry, "content"):
            kind = block.text("type", "text")
            if OWN_ROLES.get(kind, role) != role:
                raise block.error("type", f"cannot be {kind} in a message of the {role}")
            if kind == "thinking":
                thought = block.text("thinking") or history.unsealed(block.text("signature", ""))
                thoughts.append(thought)
            elif kind == "tool_use":
                arguments = block.mapping("input", {})
                calls.append(tool_call(block.text("id"), block.text("name"), arguments))
            elif kind == "tool_result":
                self.messages.append(self._result(block))
                has_results = True
            elif kind != "redacted_thinking":
                earlier_role = self.messages[-1]["role"] if self.messages else None
                may_refuse = history.may_refuse(earlier_role, bool(self.tools or self._deferred))
                parts += self._shown(block, kind, is_last and role == "user" and may_refuse)
        if parts or not has_results:
            extras = {"reasoning_content": "\n".join(filter(None, thoughts)), "tool_calls": calls}
            message = {"role": role, "content": parts}
            self.messages.append(message | {key: value for key, value in extras.items() if value})

    def _result(self, block: Fields) -> Message:
        content = self._parts(block, "content")
        if block.flag("is_error", False):
            has_text = content and not isinstance(content[0], Picture)
            first = history.only_text([content.pop(0)]) if has_text else ""
            content.insert(0, text_part(f"Error: {first}"))
        return {"role": "tool", "tool_call_id": block.text("tool_use_id"), "content": content}

    def _parts(self, fields: Fields, name: str) -> list[history.Part]:
        blocks = _blocks(fields, name)
        return [part for block in blocks for part in self._shown(block, block.text("type", "text"))]

    def _shown(self, block: Fields, kind: str, is_new: bool = False) -> list[history.Part]:
        """Returns what a block holds, or a line in its place."""
        if kind == "text":
            return [text_part(block.text("text"))]
        refuse = partial(block.error, "type") if is_new else None
        if kind == "image":
            source = block.within("source")
            if source.take("type") == "base64":
                return [self._attachments.picture(Picture.of_base64, source.text("data"), refuse)]
            return [self._attachments.picture(Picture.of_url, source.take("url"), refuse)]
        if kind in ("compaction", "search_result"):
            return self._parts(block, "content") or [text_part("")]
        if kind == "tool_reference":
            return [text_part(self._load(block.text("tool_name")))]
        if kind == "document":
            source = block.within("source")
            if (source_kind := source.take("type")) in ("text", "content"):
                return self._parts(source, "data" if source_kind == "text" else "content")
        return [self._attachments.other(kind, refuse)]

    def _load(self, name: str) -> str:
        if name in self._deferred:
            self._loaded[name] = self._deferred[name]
            return history.definitions([self._deferred[name]])
        is_listed = any(tool["function"]["name"] == name for tool in self.tools)
        return f"The tool {name} {'can be called' if is_listed else 'is no longer available'}."


def _tool(entry: Fields) -> Json:
    tool = function_tool(entry, "input_schema")
    if examples := entry.array("input_examples"):
        tool["function"]["description"] += (
            f"\n\nExamples: {json.dumps(examples, ensure_ascii=False)}"
        )
    return tool


def _blocks(fields: Fields, name: str) -> Sequence[Fields]:
    content = fields.take(name, [])
    return fields.of_each([{"text": content}] if isinstance(content, str) else content, name)
