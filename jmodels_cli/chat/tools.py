"""The tools of one request: which the model may call, and the grammar that holds it to that."""

from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from jmodels_cli.chat.forms import GENERIC, Form
from jmodels_cli.chat.grammar import Grammar, either, literal, text_without
from jmodels_cli.chat.json_schema import Schema, SchemaError
from jmodels_cli.chat.schemas.dialects import unwrapped
from jmodels_cli.chat.schemas.normal_form import HasText, normal_form
from jmodels_cli.errors import JModelsError

# Without a bound, a weak model that is held to a grammar can go on calling for ever.
MAX_CONSTRAINED_CALLS = 16

Tool = Mapping[str, Any]
ToolChoice = str | Mapping[str, Any] | None


class ToolChoiceError(JModelsError):
    pass


class Function(TypedDict):
    name: str
    arguments: dict[str, Any]


class ToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: Function


@dataclass(frozen=True)
class Tools:
    form: Form
    schemas: Mapping[str, Schema]  # It maps each tool's name to its `parameters`.
    strict: frozenset[str] = frozenset()
    allowed: tuple[str, ...] | None = None  # If it is given, only these may be called.
    must_call: bool = False
    most_calls: int | None = None

    @staticmethod
    def of(form: Form, tools: Sequence[Tool], choice: ToolChoice, parallel: bool = True) -> "Tools":
        """Checks tools and a `tool_choice` other than "none", in OpenAI's forms."""
        schemas = {}
        strict = set()
        for tool in tools:
            function = tool.get("function") if isinstance(tool, Mapping) else None
            if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
                raise JModelsError("each tool must be a dict whose 'function' has a 'name'")
            schemas[function["name"]] = unwrapped(function.get("parameters")) or {"properties": {}}
            if function.get("strict"):
                strict.add(function["name"])
        allowed: tuple[str, ...] | None = None
        most = None if parallel and not form.is_single else 1
        match choice:
            case {"type": "function", "function": {"name": str(name)}}:
                choice = "required"
                allowed = (name,)
                most = 1
            case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [*listed]}}:
                choice = mode
                allowed = tuple(Tools.of(form, listed, None).schemas)
        if choice not in (None, "auto", "required") or allowed == ():
            raise ToolChoiceError(
                'tool_choice must be "auto", "none", "required", or '
                '{"type": "function", "function": {"name": NAME}}'
            )
        if unknown := set(allowed or ()) - schemas.keys():
            raise ToolChoiceError(f"tool_choice names a tool that is not given: {min(unknown)!r}")
        if choice == "required" and not schemas:
            raise ToolChoiceError("tool_choice asks for a call, and there are no tools")
        return Tools(form, schemas, frozenset(strict), allowed, choice == "required", most)

    @property
    def needs_grammar(self) -> bool:
        return self.must_call or bool(self.strict or self.allowed)

    @property
    def needs_guidance(self) -> bool:
        """A model that was never taught its form gets its calls wrong unless a grammar helps."""
        return self.form is GENERIC and not self.needs_grammar

    def enforceable(self, has_text: HasText) -> set[str]:
        """Returns the names of the tools whose schemas have no keyword that would be refused."""
        names = set()
        for name, schema in self.schemas.items():
            with suppress(SchemaError):
                normal_form(schema, has_text, only_objects=True)
                names.add(name)
        return names

    def guidance(self, grammar: Grammar, has_text: HasText, held: Container[str]) -> str:
        """Matches calls that the model has begun by itself, or one call with no list around it."""
        call = self._call(grammar, has_text, held)
        space = r"/[ \n]{1,2}/?"
        listed = f'"[" {call} (", " {call}){{0,{MAX_CONSTRAINED_CALLS - 1}}} "]"'
        opener, closer = map(literal, self.form.tokens)
        return f"{opener} {space} ({listed} | {call}) {space} {closer}"

    def reply(self, grammar: Grammar, has_text: HasText, answer: Schema | None) -> str:
        """Matches a reply after its thinking. `answer` is the normal form of the schema for a reply
        that calls nothing."""
        form = self.form
        # Beside free text, only the tools that ask for it are held to their schemas.
        is_free = answer is None and not self.must_call
        call = self._call(grammar, has_text, self.strict if is_free else self.schemas)
        more = (self.most_calls or MAX_CONSTRAINED_CALLS) - 1
        rest = f"({literal(form.separator)} {call}){{0,{more}}}" if more else ""
        calls = grammar.rule(f"{call} {rest} {literal(form.closer)}")
        opener = "" if form.is_bare else form.opener + form.lead
        if self.must_call:
            return f"{literal(opener)} {calls}"
        if answer is not None:
            text = f"{literal(form.answer_opener)} {grammar.json(answer)}"
            return f"{literal(opener)} {calls} | {text}"
        if form.answer_opener:
            closer = f"{literal(form.closer)}?" if form.closer else ""
            prose = grammar.terminal(f"{text_without(*form.tokens)} {closer}")
            return f"{literal(opener)} {calls} | {literal(form.answer_opener)} {prose}"
        if form.is_bare:
            return rf"{calls} | /\s*[^{{\s](?s:.*)/"
        prose = grammar.terminal(text_without(*form.openers))
        head = grammar.terminal(f"{prose} {either(map(literal, form.starts))}")
        return f"{head} {calls} | {prose}"

    def _call(self, grammar: Grammar, has_text: HasText, held: Container[str]) -> str:
        """Matches a call of any allowed tool. Those that are not `held` may have any arguments."""
        rules = []
        for name in self.allowed or self.schemas:
            try:
                schema = self.schemas[name] if name in held else True
                arguments = normal_form(schema, has_text, only_objects=True)
                rules.append(self.form.rule(grammar, name, arguments))
            except SchemaError as error:
                raise SchemaError(f"{error}, in the tool {name[:100]!r}") from None
        return grammar.rule(either(rules))
