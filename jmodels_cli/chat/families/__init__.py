"""Finds a chat template's family. Each module here has a `FAMILY`, and needs no other mention."""

import pkgutil
from importlib import import_module

from jmodels_cli.chat.family import USUAL_THINKING, Family, Thinking
from jmodels_cli.chat.forms import GENERIC, Form

FAMILIES: list[Family] = sorted(
    (import_module(f"{__name__}.{found.name}").FAMILY for found in pkgutil.iter_modules(__path__)),
    key=lambda family: -family.priority,
)
FORMS = tuple(form for family in FAMILIES for form in family.forms)
THINKING_STYLES = (*(family.thinking for family in FAMILIES if family.thinking), USUAL_THINKING)


def form_of(template: str) -> Form:
    return next((form for form in FORMS if form.sign in template), GENERIC)


def thinking_of(template: str) -> Thinking | None:
    styles = (style for style in THINKING_STYLES if (style.sign or style.closer) in template)
    return next(styles, None)


def family_of(template: str) -> Family:
    form = form_of(template)
    thinking = thinking_of(template)
    for family in FAMILIES:
        if form in family.forms or (thinking and thinking is family.thinking):
            return family
    return Family()
