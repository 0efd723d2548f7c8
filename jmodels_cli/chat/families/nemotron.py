"""Nemotron Nano 2. Nano 3 has Qwen's tags."""

from jmodels_cli.chat.family import Family
from jmodels_cli.chat.forms import JsonForm

OPENER = "<TOOLCALL>"
CLOSER = "</TOOLCALL>"

FORM = JsonForm(
    OPENER, OPENER, lead="[", separator=", ", closer=f"]{CLOSER}", tokens=(OPENER, CLOSER)
)
# A fine-tune that takes Qwen's tags may keep these signs too.
FAMILY = Family((FORM,), priority=-2)
