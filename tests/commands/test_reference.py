from command_reference import reference
from jmodels_cli.commands import main
from support import PROJECT


def test_the_reference_in_the_docs_is_current():
    """If not: python scripts/command_reference.py > docs/reference.md"""
    assert (PROJECT / "docs" / "reference.md").read_text("utf-8") == reference()


def test_every_command_has_an_example():
    for name, command in main.commands.items():
        assert "Example" in command.help and f"jmodels {name}" in command.help
