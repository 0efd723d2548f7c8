"""Qwen, and the many models that have taken its tags or those of Hermes."""

from jmodels_cli.chat.calls import FUNCTION_TAG, FUNCTION_TAGS
from jmodels_cli.chat.family import Family
from jmodels_cli.chat.forms import CALL_TAGS, JsonForm, tagged_arguments
from jmodels_cli.chat.grammar import Grammar, literal
from jmodels_cli.chat.json_schema import Schema

OPENER, CLOSER = CALL_TAGS


class TagsForm(JsonForm):
    """`<tool_call><function=f><parameter=a>1</parameter></function></tool_call>`, on many lines."""

    @property
    def starts(self) -> tuple[str, ...]:
        """Qwen3-Coder often leaves the opener out."""
        return *super().starts, FUNCTION_TAG

    def rule(self, grammar: Grammar, name: str, schema: Schema) -> str:
        head = f"{name}>\n"
        arguments = tagged_arguments(grammar, schema, FUNCTION_TAGS, "\n")
        return f"{literal(head)} {arguments} {literal(FUNCTION_TAGS.call_end)}"


# Qwen3.5 and Qwen3-Coder
TAGGED = TagsForm(
    sign=FUNCTION_TAG,
    opener=OPENER,
    lead=f"\n{FUNCTION_TAG}",
    separator=f"\n{CLOSER}\n{OPENER}\n{FUNCTION_TAG}",
    closer=f"\n{CLOSER}",
    tokens=CALL_TAGS,
    other_openers=(FUNCTION_TAG,),
)
# Qwen2.5, Qwen3 and Hermes
HERMES = JsonForm(
    sign=OPENER,
    opener=OPENER,
    lead="\n",
    separator=f"\n{CLOSER}\n{OPENER}\n",
    closer=f"\n{CLOSER}",
    tokens=CALL_TAGS,
    other_openers=(FUNCTION_TAG,),
)
# Other families use these tags within forms of their own.
FAMILY = Family((TAGGED, HERMES), priority=-1)
