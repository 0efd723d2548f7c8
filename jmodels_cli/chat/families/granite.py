"""Granite 3. Granite 4 has Qwen's tags."""

from jmodels_cli.chat.family import Family, Thinking
from jmodels_cli.chat.forms import JsonForm

OPENER = "<|tool_call|>"
ANSWER_TAGS = "<response>", "</response>"

FORM = JsonForm(OPENER, OPENER, lead="[", separator=", ", closer="]", tokens=(OPENER,))
THINKING = Thinking(
    "<think>", "</think>", sign="".join(ANSWER_TAGS), switch="thinking", answer_tags=ANSWER_TAGS
)
# A fine-tune that takes Qwen's tags may keep these signs too.
FAMILY = Family((FORM,), THINKING, priority=-2)
