"""The items and tools of a request to the Responses API, in the form of OpenAI's chats."""

from collections.abc import Sequence
from functools import partial

from jmodels_cli.chat.messages import text_part
from jmodels_cli.files.pictures import Picture
from jmodels_cli.reporting import log
from jmodels_cli.serving import history
from jmodels_cli.serving.job import function_tool, tool_call
from jmodels_cli.serving.protocol import Fields, Json

# A custom tool takes free text. Models know only functions, so to them it is one with a string.
CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
}
TOOL_SEARCH = "tool_search"
TEXT_PARTS = "input_text", "output_text", "text", "reasoning_text", "summary_text"


class Conversation:
    """A deferred tool stays out of the prompt until an item loads it, and is described there."""

    def __init__(
        self, fields: Fields, given_tools: list[object], attachments: history.Attachments
    ) -> None:
        self._attachments = attachments
        self.identities: dict[str, Json] = {}  # It maps a function's name to its calls' fields.
        self.messages: list[Json] = []
        self.tools: list[Json] = []
        self.loaded_tools: list[Json] = []
        self._deferred: list[Json] = []
        self._has_hosted_search = False
        self.tools += self._tools(fields.of_each(given_tools, "tools"), may_defer=True)

        given = fields.take("input")
        if isinstance(given, str):
            given = [{"role": "user", "content": given}]
        if not isinstance(given, list) or not given:
            raise fields.error("input", "must be a string, or a list with at least one item")
        items = fields.of_each(given, "input")
        for item in items:
            self._read_item(item, is_last=item is items[-1])
        if self._has_hosted_search:  # Nothing here runs that search, so the model gets all at once.
            self.tools += self._deferred

    def _tools(self, entries: Sequence[Fields], may_defer: bool, namespace: str = "") -> list[Json]:
        tools = []
        for entry in entries:
            kind = entry.take("type", "function")
            if kind == "namespace" and not namespace:
                tools += self._tools(entry.each("tools"), may_defer, entry.text("name"))
            elif kind == "web_search" and entry.take("external_web_access") is not None:
                log.warning(
                    "Codex offers a web search, which this server lacks and the model never sees"
                )
            elif kind == TOOL_SEARCH and entry.take("execution") != "client":
                self._has_hosted_search = True
            elif entry.flag("defer_loading", False) and may_defer:
                self._deferred.append(self._tool(entry, kind, namespace))
            else:
                tools.append(self._tool(entry, kind, namespace))
        return tools

    def _tool(self, entry: Fields, kind: object, namespace: str) -> Json:
        if kind == TOOL_SEARCH:
            self.identities[TOOL_SEARCH] = {"type": "tool_search_call", "execution": "client"}
            return function_tool(entry, name=TOOL_SEARCH)
        if kind not in ("function", "custom"):
            raise entry.error("type", "can only be function, custom, namespace or tool_search here")
        tool = function_tool(entry)
        function = tool["function"]
        identity = {"type": "function_call", "name": function["name"]}
        if kind == "custom":
            identity["type"] = "custom_tool_call"
            function["parameters"] = CUSTOM_PARAMETERS
            if grammar := entry.within("format").text("definition", ""):
                function["description"] += f"\n\nThe input must follow this grammar:\n{grammar}"
        if namespace:
            identity["namespace"] = namespace
            function["name"] = f"{namespace}.{function['name']}"
        self.identities[function["name"]] = identity
        return tool

    def _read_item(self, item: Fields, is_last: bool) -> None:
        """A reply's thinking, text and calls become one message."""
        is_reference = "id" in item.names() and not {"role", "content"} & {*item.names()}
        kind = item.text("type", "item_reference" if is_reference else "message")
        if kind == "item_reference":
            raise item.error(
                "type", "is a reference to stored state; set store: false, to send whole items"
            )
        if kind == "message":
            self._read_message(item, is_last)
        elif kind == "reasoning":
            sealed = history.unsealed(item.text("encrypted_content", ""))
            if thought := self._text(item, "content") or sealed or self._text(item, "summary"):
                reply = self._reply("content", "tool_calls", "reasoning_content")
                reply["reasoning_content"] = thought
        elif kind in ("function_call", "custom_tool_call", "tool_search_call"):
            self._reply().setdefault("tool_calls", []).append(_call(item, kind))
        elif kind in ("function_call_output", "custom_tool_call_output"):
            self._add_result(item.text("call_id"), self._parts(item, "output"))
        elif kind == "tool_search_output":
            self._add_result(item.text("call_id", ""), self._load(item, may_defer=False))
        elif kind == "additional_tools":
            self._add_tools(item)
        elif kind.endswith("_call"):  # A tool that another server hosted made it.
            reply = self._reply("content", "tool_calls")
            reply["content"] = history.line_for(kind)
        else:
            line = history.line_for(kind)
            self.messages.append({"role": "user", "content": line})

    def _read_message(self, item: Fields, is_last: bool) -> None:
        role = item.choice("role", "user", "assistant", "system", "developer")
        if role == "assistant":
            self._reply("content")["content"] = self._text(item, "content")
            return
        earlier_role = self.messages[-1]["role"] if self.messages else None
        may_refuse = history.may_refuse(earlier_role, bool(self.identities))
        is_new = is_last and role == "user" and may_refuse
        self.messages.append({"role": role, "content": self._parts(item, "content", is_new)})

    def _add_tools(self, item: Fields) -> None:
        """Tools that come before the first turn are like any others."""
        if all(message["role"] in ("system", "developer") for message in self.messages):
            self.tools += self._tools(item.each("tools"), may_defer=True)
        else:
            self.messages.append({"role": "system", "content": self._load(item, may_defer=True)})

    def _load(self, item: Fields, may_defer: bool) -> str:
        tools = self._tools(item.each("tools"), may_defer)
        self.loaded_tools += tools
        return history.definitions(tools)

    def _add_result(self, call_id: str, content: str | list[history.Part]) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": content})

    def _parts(self, item: Fields, name: str, is_new: bool = False) -> list[history.Part]:
        content = item.take(name, "")
        if isinstance(content, str):
            return [text_part(content)]
        return [self._part(part, is_new) for part in item.of_each(content, name)]

    def _part(self, part: Fields, is_new: bool) -> history.Part:
        kind = part.text("type", "input_text")
        if kind == "refusal":
            return text_part(part.text("refusal"))
        if kind in TEXT_PARTS:
            return text_part(part.text("text"))
        refuse = partial(part.error, "type") if is_new else None
        if kind == "input_image":
            return self._attachments.picture(Picture.of_url, part.take("image_url"), refuse)
        return self._attachments.other(kind, refuse)

    def _text(self, item: Fields, name: str) -> str:
        return history.only_text(self._parts(item, name))

    def _reply(self, *absent: str) -> Json:
        """Returns the last message if it is a reply that lacks these so far, or else a new one."""
        last = self.messages[-1] if self.messages else None
        if not last or last["role"] != "assistant" or any(map(last.get, absent)):
            self.messages.append({"role": "assistant", "content": ""})
        return self.messages[-1]


def _call(item: Fields, kind: str) -> Json:
    if kind == "tool_search_call":
        arguments = history.past_arguments(item.take("arguments", {}))
        return tool_call(item.text("call_id", ""), TOOL_SEARCH, arguments)
    name = ".".join(filter(None, [item.text("namespace", ""), item.text("name")]))
    if kind == "custom_tool_call":
        return tool_call(item.text("call_id"), name, {"input": item.text("input")})
    return tool_call(item.text("call_id"), name, history.past_arguments(item.text("arguments", "")))
