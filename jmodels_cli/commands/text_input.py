"""Text from a file, a pipe or an argument."""

import sys

import click

from jmodels_cli.errors import JModelsError

MAX_CHARACTERS = 1 << 26

file_option = click.option(
    "-f", "--file", metavar="PATH", help="Read text from a UTF-8 file, or from stdin if it is -."
)


class _Text(click.ParamType):  # type: ignore[type-arg]  # generic only in recent versions
    name = "text"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        """Bytes that the locale could not decode are UTF-8, as files are."""
        return value.encode(errors="surrogateescape").decode(errors="surrogateescape")


TEXT = _Text()


def stdin_is_piped() -> bool:
    return sys.stdin is not None and not sys.stdin.isatty()


def read_text(path: str) -> str:
    """A byte order mark and Windows line ends make no difference."""
    name = "stdin" if path == "-" else path
    try:
        with click.open_file(path, encoding="utf-8-sig") as file:
            text: str = file.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise JModelsError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise JModelsError(f"{name} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > MAX_CHARACTERS:
        raise JModelsError(f"{name} is longer than the limit of {MAX_CHARACTERS} characters")
    return text
