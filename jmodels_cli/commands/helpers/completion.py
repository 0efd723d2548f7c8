"""Completes MODEL in the shell, with the names that `list` shows and with paths."""

import glob
import os

import click
from click.shell_completion import BashComplete, CompletionItem, add_completion_class


def complete_model(context: click.Context, _: click.Parameter, typed: str) -> list[CompletionItem]:
    from jmodels_cli.store.library import items, model_names

    known = [item.name for item in items()] if context.info_name == "rm" else model_names()
    if not (names := [name for name in dict.fromkeys(known) if name.startswith(typed)]):
        return [CompletionItem(typed, type="file")]
    # A shell completes either its own files or our words, so the files become words too.
    start = glob.escape(typed)
    paths = glob.glob(f"{start}*.gguf") + glob.glob(f"{start}*{os.sep}")  # noqa: PTH207
    return list(map(CompletionItem, names + sorted(paths)))


@add_completion_class
class _Bash(BashComplete):
    """Bash breaks a word at each colon, and replaces only the part after it."""

    def get_completion_args(self) -> tuple[list[str], str]:
        earlier, last = super().get_completion_args()
        words: list[str] = []
        for word, before in zip([*earlier, last], ["", *earlier], strict=True):
            if words and (word == ":" or (word and before == ":")):
                word = words.pop() + word
            words.append(word)
        self._typed = words[-1]
        return words[:-1], self._typed

    def format_completion(self, item: CompletionItem) -> str:
        return f"{item.type},{item.value[self._typed.rfind(':') + 1 :]}"
