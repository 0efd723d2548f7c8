"""One picture gives one answer through the commands, Python, each API and a batch."""

import json

import pytest

from clients import anthropic_client, openai_client
from jmodels_cli import JModelsError, Model
from serving import serving
from support import assert_refused, invoke
from tiny_seeing import data_url, drawn, in_base64, saved, write_seeing

IMAGES = [drawn(50, 40, 1), drawn(30, 60, 2)]
TEXT = {"type": "text", "text": "what"}
PARTS = [*({"type": "image_url", "image_url": {"url": data_url(i)}} for i in IMAGES), TEXT]
BLOCKS = [
    {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": in_base64(i)}}
    for i in IMAGES
]
INPUTS = [{"type": "input_image", "image_url": data_url(i), "detail": "auto"} for i in IMAGES]
CHAT = "/v1/chat/completions"


def user(content):
    return {"role": "user", "content": content}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_seeing(tmp_path_factory.mktemp("ways"), "qwen3.5")


@pytest.fixture(scope="module")
def files(path):
    for index, image in enumerate(IMAGES):
        (path.parent / f"a picture {index}.png").write_bytes(saved(image))
    return sorted(path.parent.glob("*.png"))


@pytest.fixture(scope="module")
def expected(path):
    with Model.load(path) as model:
        result = model.chat("what", images=IMAGES, max_tokens=8).result()
        assert result.text != model.chat("what", images=IMAGES[::-1], max_tokens=8).result().text
    return result


@pytest.fixture(scope="module")
def server(path):
    with serving(path) as running:
        yield running


def test_python(path, files, expected):
    with Model.load(path) as model:
        for messages, images in ("what", [files[0], files[1].read_bytes()]), ([user(PARTS)], None):
            assert model.chat(messages, images=images, max_tokens=8).result().text == expected.text
        assert model.batch([[user(PARTS)]], max_tokens=8)[0].text == expected.text
        assert model.generate("what", images=IMAGES, max_tokens=1).result().encode_s == 0
        for part in {"type": "image", "image": str(files[0])}, {"image_url": files[0].as_uri()}:
            with pytest.raises(JModelsError, match="reads no path"):
                model.chat([user([part])])
        with pytest.raises(JModelsError, match="more than 256 pictures"):
            model.chat("what", images=[b""] * 257)


def test_run(path, files, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("JMODELS_CACHE_DIR", str(tmp_path))
    arguments = "run", path, "-n", 8, "--json", "--image"
    first = json.loads(invoke(*arguments, files[0], "-f", files[1], "what").stdout)
    again = invoke(*arguments, "-", "--image", files[1], "what", stdin=files[0].read_bytes())
    second = json.loads(again.stdout)
    assert first["text"] == second["text"] == expected.text
    assert first["encode_s"] > second["encode_s"] == 0
    assert "user\n[picture]what" in invoke(*arguments, files[0], "what", "--show-prompt").stdout
    assert_refused(invoke(*arguments, tmp_path / "none.png"), "none.png")
    assert_refused(invoke(*arguments, "https://example.invalid/a.png"), "fetches no URL")


def test_chat(path, files, expected, tmp_path):
    lines = f'/file {files[0]}\n/image "{files[1]}" what\n/save {tmp_path}/c.json\n'
    done = invoke("chat", path, "-n", 8, stdin=lines.encode())
    assert (done.returncode, done.stdout) == (0, expected.text + "\n")
    assert json.loads((tmp_path / "c.json").read_text("utf-8"))[0] == user(PARTS)
    loaded = invoke("chat", path, "-n", 8, stdin=f"/load {tmp_path}/c.json\nand\n".encode())
    assert (
        loaded.stdout
        == invoke(
            "chat", path, "-n", 8, stdin=f"{lines}and\n".replace("/save", "/save!").encode()
        ).stdout[len(done.stdout) :]
    )


def test_the_three_apis(server, expected):
    client = openai_client(server)
    chat = client.chat.completions.create(
        model="m", messages=[user(PARTS)], max_tokens=8, temperature=0
    )
    assert chat.choices[0].message.content == expected.text
    assert chat.usage.prompt_tokens == expected.prompt_tokens
    given = [user([*INPUTS, {"type": "input_text", "text": "what"}])]
    response = client.responses.create(model="m", input=given, max_output_tokens=8, temperature=0)
    assert response.output_text == expected.text
    messages, asked = anthropic_client(server).messages, [user([*BLOCKS, TEXT])]
    message = messages.create(
        model="m", messages=asked, max_tokens=8, extra_body={"temperature": 0}
    )
    assert message.content[0].text == expected.text
    assert messages.count_tokens(model="m", messages=asked).input_tokens == expected.prompt_tokens


def test_a_tools_result(server):
    def counted(blocks):
        call = {"type": "tool_use", "id": "1", "name": "Read", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "1", "content": [TEXT, *blocks]}
        messages = [user("hi"), {"role": "assistant", "content": [call]}, user([result])]
        return server.ask("/v1/messages", {"messages": messages, "max_tokens": 1})[1]["usage"]

    def through_responses(parts):
        call = {"type": "function_call", "call_id": "1", "name": "view_image", "arguments": "{}"}
        result = {"type": "function_call_output", "call_id": "1", "output": parts}
        body = {"input": [user("hi"), call, result], "max_output_tokens": 1}
        return server.ask("/v1/responses", body)[1]["usage"]["input_tokens"]

    def total(usage):
        return usage["input_tokens"] + usage["cache_read_input_tokens"]

    rows = 6 * 5 + 2
    assert total(counted(BLOCKS[:1])) - total(counted([])) in (rows, rows + 1)
    assert through_responses(INPUTS[:1]) - through_responses([]) in (rows, rows + 1)


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("https://example.invalid/a.png", "fetches no URL"),
        ("file:///a.png", "reads no path"),
        (data_url(IMAGES[0])[:200], "damaged"),
        ("data:image/png;base64,é", "not valid base64"),
        (None, "must be a data URL"),
    ],
)
def test_a_bad_picture_is_refused_when_new_and_left_out_later(server, url, words):
    bad = user([{"type": "image_url", "image_url": {"url": url}}])
    status, answer = server.ask(CHAT, {"messages": [bad]})
    assert (status, answer["error"]["param"]) == (400, "messages[0].content")
    assert words in answer["error"]["message"]
    later = [bad, {"role": "assistant", "content": "no"}, user("so")]
    assert server.ask(CHAT, {"messages": later, "max_tokens": 1})[0] == 200


def test_limits(server):
    status, answer = server.ask(CHAT, {"messages": [user(PARTS[:1] * 257)]})
    assert status == 400 and "more than 256 pictures" in answer["error"]["message"]
    heavy = {"url": data_url(IMAGES[0]).rstrip("=") + "A" * (20 << 20)}
    body = {"messages": [user([{"type": "image_url", "image_url": heavy}])], "max_tokens": 1}
    assert server.ask(CHAT, body)[0] == 200


def test_batch(path, expected, tmp_path):
    body = {"messages": [user(PARTS)], "max_tokens": 8, "temperature": 0}
    line = {"custom_id": "a", "method": "POST", "url": CHAT, "body": body}
    (tmp_path / "in").write_text(json.dumps(line))
    arguments = "batch", path, tmp_path / "in", "--output", tmp_path / "out"
    assert invoke(*arguments).returncode == 0
    [choice] = json.loads((tmp_path / "out").read_text())["response"]["body"]["choices"]
    assert choice["message"]["content"] == expected.text
    assert_refused(invoke(*arguments, "--image-tokens", 9), "holds answers from")


def test_a_batch_keeps_to_the_projector_that_it_found(tmp_path):
    def brighter(keys, tensors):
        tensors["v.patch_embd.bias"] += 1

    def job(*contents):
        bodies = ({"messages": [user(content)], "max_tokens": 2} for content in contents)
        lines = ({"custom_id": str(n), "url": CHAT, "body": b} for n, b in enumerate(bodies))
        (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
        return invoke("batch", path, tmp_path / "in", "--output", tmp_path / "out")

    path = write_seeing(tmp_path, "qwen3.5")
    quoted = json.dumps(PARTS[0])[:60]
    assert job(quoted).returncode == 0
    assert "mmproj" not in (tmp_path / "out").read_text()
    assert "2 rows, 1 of them new; 0 are errors" in job(quoted, PARTS).stderr
    write_seeing(tmp_path, "qwen3.5", edit_projector=brighter)
    assert_refused(job(quoted, PARTS, PARTS), "holds answers from", "mmproj-")
    write_seeing(tmp_path, "qwen3.5")
    assert "3 rows, 1 of them new; 0 are errors" in job(quoted, PARTS, PARTS).stderr
