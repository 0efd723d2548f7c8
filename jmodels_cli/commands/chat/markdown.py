"""Draws a reply as Markdown while it streams.

Only the block that is still growing is ever drawn again, from its first changed line. rich's Live
would redraw the whole reply, and cannot once that is taller than the screen.
"""

import os
import re
import sys
import textwrap
import time
from typing import ClassVar, NamedTuple

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.console import Console, ConsoleOptions, RenderResult
from rich.markdown import CodeBlock, Heading, Markdown, TableElement
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from jmodels_cli.chat.replies import Part
from jmodels_cli.commands.helpers.terminal import ReplyPrinter, harmless
from jmodels_cli.system.streams import is_terminal

# Drawing shares a thread with decoding, so it rests this many times as long as it works.
REST = 20
# With these rules on, text such as `List<T>` or `[1]: source` would vanish.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])
_PARSER.disable(["entity", "image", "reference"])
_FENCED = re.compile(r"^(( *)(```+|~~~+)[^`\n]*\n)(.*?)(?:^ *(\3) *$|\Z)", re.MULTILINE | re.DOTALL)


def _parse(text: str) -> list[Token]:
    """Models often indent a fence in a list, and not its code. CommonMark would end the block
    there, and then take all later code for prose and all prose for code."""

    def aligned(match: re.Match[str]) -> str:
        opening, indent, _, code, closing = match.groups("")
        if any(line.strip() and not line.startswith(indent) for line in code.split("\n")):
            code = textwrap.indent(code, indent)
        if closing:
            closing = indent + closing
        return opening + code + closing if indent else match[0]

    return _PARSER.parse(_FENCED.sub(aligned, text))


def can_redraw() -> bool:
    console = Console()
    return not (console.is_dumb_terminal or console.legacy_windows)


class MarkdownPrinter:
    """Shows the answer on stdout, and any thinking on stderr, dimmed."""

    def __init__(self, quiet: bool) -> None:
        self._answer = _Stream(Console(), "none")
        self._thinking = _Stream(Console(stderr=True), "dim")
        self._plain = ReplyPrinter(quiet) if quiet or not is_terminal(sys.stderr) else None

    def show(self, part: Part) -> None:
        kind, piece = part
        if kind == "text":
            self._answer.is_spaced |= self._thinking.finish()
            self._answer.add(piece)
        elif self._plain:
            self._plain.show(part)
        else:
            self._answer.finish()
            self._thinking.add(piece)

    def finish(self) -> None:
        self._thinking.finish()
        self._answer.finish()


class _Line(NamedTuple):
    drawn: str  # It has the escape codes of its styles.
    cells: int


class _Stream:
    """The cursor always rests at the start of the line below the text."""

    def __init__(self, console: Console, style: str) -> None:
        self.is_spaced = False  # A blank line comes before the next block.
        self._console = console
        self._style = style
        self._text = ""
        self._next_time = 0.0
        self._shown: list[_Line] = []

    def add(self, piece: str) -> None:
        self._text += harmless(piece)
        if (start := time.perf_counter()) < self._next_time:
            return
        # Until a block's first line is whole, it could still turn out to continue the last.
        lines = self._text.split("\n")
        tokens = _parse("\n".join(lines[:-1]))
        starts = [token.map[0] for token in tokens if token.map and not token.level]
        if len(starts) > 1:
            self._end_block("\n".join(lines[: starts[-1]]), "\n".join(lines[starts[-1] :]))
        self._draw(self._text, is_final=False)
        self._next_time = start + REST * (time.perf_counter() - start)

    def finish(self) -> bool:
        """Says whether there was any text."""
        if has_text := bool(self._text.strip()):
            self._end_block(self._text, "")
        return has_text

    def _end_block(self, block: str, rest: str) -> None:
        self._draw(block, is_final=True)
        self._text = rest
        self.is_spaced = True

    def _draw(self, text: str, is_final: bool) -> None:
        # rich would believe $COLUMNS, which does not follow a resize.
        width, height = os.get_terminal_size(self._console.file.fileno())
        width, height = (width, height) if width and height else self._console.size
        old = self._shown
        new = self._render(text, width)
        common = min(len(old), len(new))
        same = next((n for n in range(common) if old[n] != new[n]), common)
        # A terminal that has narrowed has wrapped the lines that were too long for it.
        rows = sum(max(1, -(-line.cells // width)) for line in old[same:])
        if rows >= height and not is_final:
            return  # The change is above the screen, so the block is drawn once more at its end.
        up = min(rows, height - 1)
        erase = f"\x1b[{up}F\x1b[J" if up else ""
        self._shown = [] if is_final else new
        self._console.file.write(erase + "".join(f"{line.drawn}\n" for line in new[same:]))
        self._console.file.flush()

    def _render(self, text: str, width: int) -> list[_Line]:
        console = self._console
        lines = list[_Line]()
        options = console.options.update_width(width)
        for segments in console.render_lines(_Markdown(text, self._style), options, pad=False):
            line = Text.assemble(*((part.text, part.style or "") for part in segments))
            line.rstrip()
            with console.capture() as captured:
                console.print(line, end="", soft_wrap=True)
            if lines or line:
                lines.append(_Line(captured.get(), line.cell_len))
        while lines and not lines[-1].cells:
            lines.pop()
        return [_Line("", 0), *lines] if self.is_spaced and lines else lines


class _Code(CodeBlock):
    """It has no margin or background, so it can be copied as it is."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Syntax(str(self.text).rstrip(), self.lexer_name, theme="ansi_dark", word_wrap=True)


class _Heading(Heading):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Text.assemble(self.text, style="bold")


class _Table(TableElement):
    """rich would cut a word short in a narrow column."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            if isinstance(table, Table):
                for column in table.columns:
                    column.overflow = "fold"
            yield table


class _Markdown(Markdown):
    elements: ClassVar = Markdown.elements | {
        "fence": _Code,
        "code_block": _Code,
        "heading_open": _Heading,
        "table_open": _Table,
    }

    def __init__(self, text: str, style: str) -> None:
        super().__init__("", style=style, hyperlinks=False)
        self.parsed: list[Token] = _parse(text)
        for token in (child for block in self.parsed for child in block.children or ()):
            if token.type == "softbreak":  # A model means its line breaks, as in a poem.
                token.type = "hardbreak"
