"""`chat`, from a pipe and in a terminal."""

import json
import os
import re
import subprocess

import pexpect
import pytest

from jmodels_cli import Model
from random_model import CHAT_TEMPLATE, as_type, write_model
from support import COMMAND, invoke
from tiny import TINY

SHORT = ["-n", "6", "--ignore-eos"]


def chat(path, *lines, options=()):
    done = invoke("chat", path, *SHORT, *options, stdin="\n".join(lines).encode())
    assert done.returncode == (1 if "Error: " in done.stderr else 0), done.stderr
    return done


def test_a_conversation_is_saved_and_goes_on(tiny, tmp_path):
    saved = tmp_path / "é chat.json"
    chat(tiny(), "forgotten", "/system be brief", "/clear", "hi", f"/save {saved}", "/bye", "never")
    messages = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "hi"}]
    with Model.load(tiny()) as model:
        messages.append(model.chat(messages, max_tokens=6, ignore_eos=True).result().message)
        assert json.loads(saved.read_text("utf-8")) == messages
        messages.append({"role": "user", "content": "/etc/hosts?"})
        expected = model.chat(messages, max_tokens=6, ignore_eos=True).result().text
    done = chat(tiny(), f"/load {saved}", "/etc/hosts?", "/retry", f"/save {saved}")
    assert done.stdout.startswith(expected + "\n") and " cached" in done.stderr
    *kept, retried = json.loads(saved.read_text("utf-8"))
    assert kept == messages and retried["content"] != expected


def test_a_mistake_costs_one_line_and_nothing_else(tiny, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    mistakes = "/retry", "/fly", "/load", f"/load {notes}", f"/save {notes}", "/think hard"
    done = chat(tiny(), *mistakes, "/help", "hi")
    assert done.stderr.count("Error: ") == len(mistakes) and notes.read_text() == "mine"
    assert done.stdout == chat(tiny(), "hi").stdout


def test_each_reply_that_is_cut_short_gets_a_notice(tiny):
    assert chat(tiny(), "a", "b", "/retry").stderr.count("Note: stopped after 6 tokens") == 3


def test_text_after_a_command_that_takes_none_is_not_dropped_in_silence(tiny):
    done = chat(tiny(), "hi", "/retry but shorter", "/clear the table", "/bye now")
    assert done.stderr.count("takes no text") == 3 and done.stderr.count("prefill") == 1


def test_saving_replaces_only_a_saved_conversation(tiny, tmp_path):
    request, pipe, link, target = (
        tmp_path / name for name in ("request", "pipe", "link", "target")
    )
    request.write_text(body := '{"messages": [{"role": "user", "content": "a"}], "seed": 1}')
    os.mkfifo(pipe)
    link.symlink_to(target)
    done = chat(tiny(), f"/load {request}", *(f"/save {path}" for path in (request, pipe, link)))
    assert done.stderr.count("Error: ") == 2 and request.read_text() == body and pipe.is_fifo()
    assert link.is_symlink() and json.loads(target.read_text()) == json.loads(body)["messages"]


def test_another_conversations_file_stays_unless_saving_is_forced(tiny, tmp_path):
    saved, other = tmp_path / "saved", tmp_path / "other"
    twice = "one", f"/save {saved}", "two", f"/save {other}", f"/save {saved}"
    assert chat(tiny(), *twice).returncode == 0
    before = saved.read_bytes()
    for lines in ["hi"], [f"/load {saved}", "/clear"], [f"/load {saved}", f"/load {other}", "hi"]:
        done = chat(tiny(), *lines, f"/save {saved}")
        assert "/save! replaces it" in done.stderr and saved.read_bytes() == before
    assert chat(tiny(), "hi", f"/save! {saved}", "/undo", f"/save {saved}").returncode == 0
    assert json.loads(saved.read_bytes()) == []


def test_a_pipe_is_answered_line_by_line_and_a_changed_file_stays(tiny, tmp_path):
    saved = tmp_path / "saved"
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*COMMAND, "chat", tiny(), "-q", *SHORT], bufsize=0, **pipes) as process:
        process.stdin.write(b"a\n")
        assert process.stdout.read(1)
        process.stdin.write(f"/save {saved}\n".encode())
        assert process.stderr.readline() == b"saved 2 messages\n"
        saved.write_text("[]")
        _, errors = process.communicate(f"/save {saved}\n".encode())
    assert b"something else has changed" in errors
    assert (process.returncode, saved.read_text()) == (1, "[]")


def test_a_line_that_is_not_text_ends_a_piped_chat(tiny):
    done = chat(tiny(), "hi", "a\0b", "never")
    assert "line 2 of stdin holds a NUL" in done.stderr
    assert done.stdout == chat(tiny(), "hi").stdout


def test_half_an_emoji_in_a_saved_chat(tiny, tmp_path):
    (saved := tmp_path / "saved").write_text('[{"role": "user", "content": "cut \\ud83d"}]')
    assert chat(tiny(), f"/load {saved}", "hi", f"/save {saved}").returncode == 0
    assert json.loads(saved.read_bytes())[0]["content"] == "cut \ufffd"


@pytest.mark.slow
def test_json_that_is_cut_short_is_an_error(tiny):
    schema = json.dumps({"const": "the rain " * 9})
    done = invoke("chat", tiny(), "-n", 2, "--json-schema", schema, stdin=b"hi\n/retry\n")
    assert (done.returncode, done.stderr.count("Error: the JSON is incomplete")) == (1, 2)


def test_a_full_context_drops_the_oldest_whole_turns(tiny, tmp_path):
    lines = [f"the {n} rain" for n in range(12)]
    done = chat(tiny(), "/system be brief", *lines, f"/save {tmp_path}/c", options=["-c", 200])
    assert "Error" not in done.stderr and done.stderr.count("decode 6 tokens") == 12
    dropped = sum(int(n or 1) for n in re.findall(r"the (\d*) ?oldest", done.stderr))
    system, *turns, last = json.loads((tmp_path / "c").read_bytes())
    assert 0 < dropped < 11 and [turn["content"] for turn in turns[::2]] == lines
    with Model.load(tiny(), ctx_size=200) as model:
        seen = [system, *turns[2 * dropped :]]
        assert model.chat(seen, max_tokens=6, ignore_eos=True).result().message == last


def test_a_message_that_can_never_fit_drops_nothing(tiny):
    done = chat(tiny(), "hi", "rain " * 500, "and", options=["-c", 200])
    assert done.stderr.count("Error: ") == 1 and "dropped" not in done.stderr
    assert done.stdout == chat(tiny(), "hi", "and").stdout


def test_set_undo_file_and_exit(tiny, tmp_path):
    (notes := tmp_path / "my notes.txt").write_bytes(b"\xef\xbb\xbf/bye\r\ntwo\r\n")
    sampled = "/set temp 1", "/set parameter seed 5"
    undone = f"/file {notes}", "/undo", "oops", "/undo"
    done = chat(tiny(), *undone, *sampled, f"/file {notes}", "hi", "/exit", "never")
    expected = invoke("run", tiny(), "-f", notes, "hi", *SHORT, "--temp", 1, "--seed", 5).stdout
    assert done.stdout == chat(tiny(), "oops").stdout + expected
    mistakes = "/undo", "/set temp hot", "/set tmep 1", "/set top-p 7", "/file", "/file none"
    done = chat(tiny(), *mistakes, "hi")
    assert done.stderr.count("Error: ") == len(mistakes) and "did you mean temp?" in done.stderr
    assert done.stdout == chat(tiny(), "hi").stdout


@pytest.fixture
def terminal():
    def start(*arguments):
        environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
        command = [*COMMAND[1:], "chat", *map(str, arguments)]
        children.append(pexpect.spawn(COMMAND[0], command, env=environment, timeout=60))
        children[-1].expect(">>>")
        return children[-1]

    children = []
    yield start
    for child in children:
        child.close()


def enter(child, keys, expected):
    child.send(keys + "\r")
    child.expect(expected)
    child.expect(">>>")


@pytest.mark.slow
def test_editing_pasting_and_history(tiny, tmp_path, terminal):
    child = terminal(tiny(), *SHORT)
    enter(child, "\x1b[200~one\ntwo\x1b[201~", "tokens/s")
    enter(child, "ello\x01h", "tokens/s")  # Ctrl-A goes to the start
    enter(child, "\x1b[A!", "tokens/s")  # Up
    enter(child, f"/save {tmp_path}/c.json", "saved 6")
    child.sendeof()
    child.expect(pexpect.EOF)
    assert child.wait() == 0
    asked = [message["content"] for message in json.loads((tmp_path / "c.json").read_bytes())[::2]]
    assert asked == ["one\ntwo", "hello", "hello!"]
    # The history outlives the process, and its last entry names the first conversation's file.
    enter(terminal(tiny(), *SHORT), "\x1b[A", "/save! replaces it")


def test_a_users_file_with_the_historys_name_is_left_alone(tiny, tmp_path, terminal, monkeypatch):
    monkeypatch.setenv("JMODELS_CACHE_DIR", str(tmp_path))
    (tmp_path / "chat_history").write_text("mine")
    enter(terminal(tiny(), *SHORT), "hi", "tokens/s")
    assert (tmp_path / "chat_history").read_text() == "mine"


def test_thinking_is_dim_and_ctrl_c_keeps_the_conversation(tmp_path, terminal):
    thinks = {"tokenizer.chat_template": CHAT_TEMPLATE + "<think>"}
    path = write_model(
        tmp_path / "m", TINY["gemma3-deep"], as_type("Q8_0"), lambda k, _: k.update(thinks)
    )
    child = terminal(path, "--ignore-eos", "--temp", 1)
    child.send("hi\r")
    child.expect_exact("\x1b[2m")
    child.sendintr()
    child.expect("tokens/s")
    child.expect(">>>")
    enter(child, f"/save {tmp_path}/c.json", "saved 2")
    assert json.loads((tmp_path / "c.json").read_bytes())[1]["reasoning_content"]
