"""A user's regular expression, GBNF or Lark grammar, in llguidance's Lark notation."""

import re

from jmodels_cli.chat.json_schema import SchemaError
from jmodels_cli.chat.schemas.patterns import translated
from jmodels_cli.errors import JModelsError

MAX_CHARACTERS = 1 << 20

_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)
_STRING = r'"(?:\\.|[^"\\\n])*"'
_CLASS = r"\[(?:\\.|[^\]\\\n])*\]"
_GBNF_LAYOUT = re.compile(rf"({_STRING}|{_CLASS})|#[^\n]*")
_FLAGS = re.compile(r"\^?(\(\?[isu]+\))")
_RULE_NAME = re.compile(r"^[a-z_]\w*:", re.MULTILINE)


class GrammarError(JModelsError):
    """A choice, an expression or a grammar is wrong, or cannot be enforced."""


def check_size(name: str, text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise GrammarError(f"the {name} is over the limit of {MAX_CHARACTERS} characters")


def of_regex(pattern: str) -> str:
    """Matches the texts that the pattern matches whole. Its dialect is that of schemas."""
    flags = ""
    if found := _FLAGS.match(pattern):
        flags = found[1]
        pattern = pattern[found.end() :]
    try:
        translated(pattern)  # A stray bracket would pair with one of those below.
        whole = translated(f"{flags}^(?:{pattern})$")
    except SchemaError as error:
        raise GrammarError(f"the regex cannot be enforced:{str(error).partition(':')[2]}") from None
    return f"start: /{whole}/"


def is_gbnf(grammar: str) -> bool:
    return _GBNF_RULE.search(grammar) is not None


def plain_gbnf(grammar: str) -> str:
    """Spells out what llguidance would read otherwise than llama.cpp does: a dot matches a line
    feed too, and a line may begin with the next alternative."""
    bare = _GBNF_LAYOUT.sub(lambda found: found[1] or "", re.sub("\r\n?", "\n", grammar))
    changes = re.compile(rf"({_STRING}|{_CLASS})|(\.)|\n\s*\|")
    return changes.sub(lambda found: found[1] or (r"([^\n] | [\n])" if found[2] else " |"), bare)


def as_one_terminal(lark: str) -> str | None:
    """llguidance makes each GBNF rule that does not recurse a terminal, and its lexer never backs
    up. Within one terminal it tries every split of the text, as llama.cpp does."""
    if _RULE_NAME.findall(lark) != ["start:"]:
        return None
    return re.sub("^start:", "start: THE__WHOLE\nTHE__WHOLE:", lark, count=1, flags=re.MULTILINE)


def after_a_space(lark: str) -> str:
    return f'start: " " answer\nanswer: %lark {{\n{lark}\n}}'
