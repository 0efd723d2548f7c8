"""What `chat` leaves on the screen of a real terminal, which is tmux's."""

import re
import shlex
import shutil
import subprocess
import tempfile
import time

import pytest

from scripted import model_with, saying
from support import COMMAND, invoke, require

WORDS = "Seven silver swans swam silently seaward, and nobody saw where they landed. "
REPLY = ["# Title\n\n", "Some **bo", "ld** `List<T>`. ", WORDS, "\n\n- one\n"]
REPLY += ["  ```py\n", "if x:\n    y  # *a*\n", "```\n", "- **two**"]  # A model indents like this.


class Screen:
    def __init__(self, socket, arguments):
        self._tmux = ["tmux", "-u", "-S", socket, "-f", "/dev/null"]
        command = shlex.join([*COMMAND, "chat", *map(str, arguments)])
        self.tmux("new-session", "-d", "-x", 60, "-y", 24, f"{command}; echo status $?; sleep 60")
        self.wait_for(">>>")

    def tmux(self, *arguments):
        return subprocess.check_output([*self._tmux, *map(str, arguments)]).decode()

    def text(self, *options):
        return self.tmux("capture-pane", "-p", "-S", "-", *options)

    def wait_for(self, text, count=1, then_prompt=False):
        for _ in range(3000):
            seen = self.text("-J")
            if seen.count(text) >= count and (not then_prompt or seen.rstrip().endswith(">>>")):
                return self.text()
            time.sleep(0.02)
        pytest.fail(f"{text!r} never came:\n{seen}")

    def enter(self, line):
        """It counts speed lines, because a resize may leave a second copy of the prompt."""
        replies = self.text("-J").count("prefill")
        self.tmux("send-keys", line, "Enter")
        return self.wait_for("prefill", replies + 1, then_prompt=True)


@pytest.fixture
def screen():
    def start(*arguments):
        started.append(Screen(f"{folder}/socket", arguments))
        return started[-1]

    require(shutil.which("tmux"), "needs tmux")
    started = []
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        yield start
        for each in started:
            each.tmux("kill-server")


def test_markdown_is_drawn_and_wraps_at_words_after_a_resize(tmp_path, screen):
    path = saying(tmp_path / "m", *REPLY)
    assert invoke("chat", path, stdin=b"hi").stdout == "".join(REPLY) + "\n"
    terminal = screen(path)
    for width in 60, 31:
        terminal.tmux("resize-window", "-x", width)
        reply = terminal.enter("hi").rpartition("Title")[2].partition("prefill")[0]
        expected = f"Some bold List<T>. {WORDS} • one if x: y # *a* • two"
        assert reply.split() == expected.split()
        assert "   if x:\n       y" in reply
        assert width - 10 < max(map(len, reply.splitlines())) <= width
    styled = terminal.text("-e")
    assert "\x1b[1mbold" in styled and re.search(r"[\[;]2m(\x1b\[\d+m)*prefill", styled)


def test_a_full_context_and_ctrl_c_leave_the_chat_going(tiny, screen):
    terminal = screen(tiny("gemma3-deep"), "--ignore-eos", "-n", 20, "-c", 150)
    for turn in range(6):
        seen = terminal.enter(f"the rain {turn}")
    assert "the context is full, so" in seen and "Error" not in seen
    terminal.tmux("send-keys", "half a line", "C-c")
    terminal.wait_for("half a line", then_prompt=True)
    terminal.tmux("send-keys", "/exit", "Enter")
    assert terminal.wait_for("status 0").count("prefill") == 6


def test_a_resize_and_ctrl_c_in_the_middle_of_a_reply(tmp_path, screen):
    path = model_with(tmp_path / "m", keys={"llama.context_length": 1 << 20})
    terminal = screen(path, "-n", -1, "--ignore-eos", "--temp", 1)
    terminal.tmux("send-keys", "hi", "Enter")
    terminal.wait_for("e", 20)  # A block that is taller than the screen may wait for its end.
    terminal.tmux("resize-window", "-x", 40, ";", "send-keys", "C-c")
    terminal.wait_for("it was interrupted", then_prompt=True)
    terminal.tmux("send-keys", "/undo", "Enter")
    assert "Traceback" not in terminal.wait_for("took back")


def test_tab_completes_commands_and_paths(tiny, tmp_path, screen):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "notes.txt").write_text("mine")
    terminal = screen(tiny())
    terminal.tmux("resize-window", "-x", 500)  # The editor would break the path across lines.
    for keys, completed in ("/fi", "/file"), (f" {tmp_path}/f", "/folder/"), ("n", "notes.txt"):
        terminal.tmux("send-keys", keys, "Tab")
        terminal.wait_for(completed)
    terminal.tmux("send-keys", "Enter")
    terminal.wait_for("notes.txt goes with your next message")
