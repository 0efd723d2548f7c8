"""Llama 3.1 and later, whose call is bare JSON."""

from jmodels_cli.chat.family import Family
from jmodels_cli.chat.forms import JsonForm

# A fine-tune that takes Qwen's tags may keep these signs too.
FAMILY = Family((JsonForm(sign="<|start_header_id|>ipython", opener="{"),), priority=-2)
