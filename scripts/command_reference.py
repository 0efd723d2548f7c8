"""Prints docs/reference.md, which is every command's --help."""

import click

from jmodels_cli.commands import main


def reference() -> str:
    root = click.Context(main, info_name="jmodels", terminal_width=100, **main.context_settings)
    contexts = [click.Context(command, root, name) for name, command in main.commands.items()]
    sections = [f"## {c.command_path}\n\n```text\n{c.get_help()}\n```\n" for c in (root, *contexts)]
    return "\n".join(
        ["# Command reference\n\nMade by `scripts/command_reference.py`.\n", *sections]
    )


if __name__ == "__main__":
    click.echo(reference(), nl=False)
