"""Chat templates for Ollama's files that hold none. Ollama keeps its own outside the file, in Go.

Without tools, each gives the prompt of its family's published template. One that has no form of
call leaves tools to the generic form.
"""

import json
from importlib.resources import files

_QWEN_THINKS = "{% set thought = ['<think>', '</think>'] %}"
_HERMES_CALL = """{% macro written(name, arguments) -%}
{"name": "{{ name }}", "arguments": {{ arguments | tojson }}}
{%- endmacro %}{% set gap = '\\n' %}"""
_TAGGED_CALL = """{% macro written(name, arguments) -%}
<function={{ name }}>
{% for key, value in arguments.items() %}
<parameter={{ key }}>
{{ value | tojson if value is iterable and value is not string else value }}
</parameter>
{% endfor %}
</function>
{%- endmacro %}{% set gap = '\\n\\n' %}"""


def _source(name: str) -> str:
    return files(__name__).joinpath(f"{name}.jinja").read_text("utf-8")


def gemma3() -> str:
    return _source("gemma3")


def gemma4(is_small: bool) -> str:
    """The larger models expect an empty thought where they are not to think."""
    return f"{{% set skips_thought = {not is_small} %}}" + _source("gemma4")


def for_signs(signs: str, architecture: str, renderer: str) -> str | None:
    """`signs` is Ollama's template, or else the model's control tokens. `renderer` names the code
    that Ollama uses in place of a template."""
    if "<|turn>" in signs:
        return gemma4(is_small=renderer.endswith("small"))
    if "<start_of_turn>" in signs:
        return gemma3()
    if "<|channel|>" in signs:
        return _source("harmony")
    if "<arg_key>" in signs:
        return _source("glm")
    if "[ARGS]" in signs:
        return _source("mistral")
    if "<|im_start|>" in signs and "<tool_call>" in signs:
        return _qwen(signs, architecture, renderer)
    return next((_plain(*turns) for sign, turns in _PLAIN_TURNS.items() if sign in signs), None)


def _qwen(signs: str, architecture: str, renderer: str) -> str:
    is_recent = architecture.startswith(("qwen35", "nemotron"))
    is_tagged = is_recent or "coder" in renderer or "<function=" in signs
    settings = _TAGGED_CALL if is_tagged else _HERMES_CALL
    if "<think>" in signs and not renderer.endswith(("coder", "instruct")):
        settings += _QWEN_THINKS
    if is_recent or renderer.endswith("thinking"):
        settings += "{% set opens_thought = true %}"
    return settings + _source("qwen")


def _turns(opening: str, closing: str) -> tuple[str, str, str]:
    system, user, assistant = (opening.format(role) for role in ("system", "user", "assistant"))
    return f"{system}{{}}{closing}", f"{user}{{}}{closing}", f"{assistant}{{}}{closing}"


# Each sign has the turns of the system, the user and the assistant. The first that is found counts.
_PLAIN_TURNS = {
    "<|im_sep|>": _turns("<|im_start|>{}<|im_sep|>", "<|im_end|>"),
    "<\uff5cUser\uff5c>": (
        "{}",
        "<\uff5cUser\uff5c>{}",
        "<\uff5cAssistant\uff5c>{}<\uff5cend\u2581of\u2581sentence\uff5c>",
    ),
    "<|start_of_role|>": _turns("<|start_of_role|>{}<|end_of_role|>", "<|end_of_text|>\n"),
    "<|im_start|>": _turns("<|im_start|>{}\n", "<|im_end|>\n"),
    "<|start_header_id|>": _turns("<|start_header_id|>{}<|end_header_id|>\n\n", "<|eot_id|>"),
    "<|end|>": _turns("<|{}|>\n", "<|end|>\n"),
    "[SYSTEM_PROMPT]": ("[SYSTEM_PROMPT]{}[/SYSTEM_PROMPT]", "[INST]{}[/INST]", "{}</s>"),
    "[INST]": ("", "[INST] {} [/INST]", " {}</s>"),
}


def _plain(system: str, user: str, assistant: str) -> str:
    """A family with no turn for the system gets that message as part of the user's."""
    turns = {"system": system, "user": user, "assistant": assistant}
    marks = {role: turn.split("{}") for role, turn in turns.items() if turn}
    return f"{{% set marks = {json.dumps(marks, ensure_ascii=False)} %}}" + _source("plain")
