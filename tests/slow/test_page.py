"""The chat page, driven in Chromium against a real server."""

import base64
import importlib.util
import json
import shutil

import pytest

from jmodels_cli import Model
from random_model import CHAT_TEMPLATE
from scripted import USER_DEFINED, model_with, saying
from serving import serving
from support import eventually, invoke, require
from tiny_seeing import drawn, in_base64, saved, write_seeing

KEY = "open sesame"
THINKING = ["<think>", "Let me see.", "</think>"]
MARKDOWN = [
    "# Title\n\nSome **bold",
    "** and `code`, in snake_case_words.\n\n1. one\n   - inner\n2. two\n\n",
    "| a | b |\n|---|--:|\n| 1 | 2 |\n\n```python\nif a < b:\n",
    "    pass\n```\n[a link](https://example.invalid/)",
]
HOSTILE = [
    '<script>window.ran = 1</script><img src="/leak" onerror="window.ran = 1">\n\n',
    "![picture](http://127.0.0.1:9/leak) [link](javascript:window.ran=1)",
    " [data](data:text/html,a)\n\n",
    '```"><svg onload="window.ran=1">\n</code><iframe src="/leak">\n```',
]
PASTE = """data => {
    const clipboardData = new DataTransfer();
    const bytes = Uint8Array.from(atob(data), (character) => character.charCodeAt(0));
    clipboardData.items.add(new File([bytes], "image.png", { type: "image/png" }));
    document.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
}"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    marks = dict.fromkeys(THINKING[::2], USER_DEFINED)
    thinks = CHAT_TEMPLATE + "{# </think> #}"
    saying(folder / "markdown.gguf", *THINKING, *MARKDOWN, template=thinks, specials=marks)
    saying(folder / "<b>hostile.gguf", *HOSTILE)
    # Its reply is a loop, which ends only with the context.
    model_with(
        folder / "endless.gguf",
        CHAT_TEMPLATE + "<|go|>",
        {"more ": USER_DEFINED, "and ": USER_DEFINED},
        {"<|go|>": ["more ", "and ", "more "]},
        {"llama.context_length": 1 << 17},
    )
    return folder


@pytest.fixture(scope="module")
def seeing(folder):
    return write_seeing(folder, "qwen3.5")


@pytest.fixture(scope="module")
def server(folder, seeing):
    with serving(seeing, "--models-dir", folder, "--api-key", KEY) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    require(importlib.util.find_spec("playwright"), "playwright is not installed")
    require(shutil.which("chromium"), "chromium is not on the PATH")
    from playwright.sync_api import sync_playwright

    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=[only_loopback, "--no-proxy-server"]
        )


@pytest.fixture
def page(browser, server):
    """Gives the key when it is asked for, and fails on an error or a request for anything else."""
    address = f"http://127.0.0.1:{server.port}/"
    faults, requests = [], set()
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: requests.add(request.url.removeprefix(address)))
        page.goto(address)
        for key, hint in ("wrong", "--api-key"), (KEY, "not accepted"):
            page.locator("#key-dialog[open]", has_text=hint).wait_for()
            page.keyboard.type(f"{key}\n")
        page.wait_for_selector("#model option", state="attached")
        yield page
    assert not faults
    others = {url for url in requests if not url.startswith(("page/", "data:", "#"))}
    assert others <= {"", "v1/models", "api/chat"}


def ask(page, model, text, waits=True):
    page.select_option("#model", model)
    page.fill("#prompt", text)
    page.keyboard.press("Enter")
    if waits:
        page.get_by_role("button", name="Retry").wait_for()


def exported(page):
    with page.expect_download() as download:
        page.click("#export")
    return download.value.path()


def test_an_answer_and_a_reload(page):
    ask(page, "markdown.gguf", "Hi")
    for _ in range(2):
        reply = page.locator("article.assistant")
        shown = {
            "h1": "Title",
            "strong": "bold",
            "ol ul li": "inner",
            "td.right": "2",
            "a": "a link",
        }
        assert {tag: reply.locator(tag).inner_text() for tag in shown} == shown
        assert "snake_case_words" in reply.inner_text() and "tokens/s" in reply.inner_text()
        assert not reply.get_by_text("Let me see.").is_visible()
        reply.locator("summary").press("Enter")
        assert reply.get_by_text("Let me see.").is_visible()
        reply.locator(".code button").click()
        assert page.evaluate("navigator.clipboard.readText()") == "if a < b:\n    pass"
        page.reload()
    page.click("#new")
    assert not page.locator("article").count()
    page.get_by_role("button", name="Hi", exact=True).click()
    page.locator("article.assistant").wait_for()
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_label("Delete Hi").click()
    page.locator("#chats li").wait_for(state="detached")


def test_stop_and_retry(page, server):
    def closed():
        return sum("endless.gguf" in line and "was closed" in line for line in server.lines)

    ask(page, "endless.gguf", "Go", waits=False)
    for count, stop in (1, lambda: page.click("#stop")), (2, lambda: page.keyboard.press("Escape")):
        page.locator("[aria-busy=true]", has_text="more and more").wait_for()
        stop()
        page.locator("article.assistant", has_text="stopped").wait_for()
        eventually(lambda: closed() == count)  # noqa: B023
        assert page.locator("article").count() == 2
        page.get_by_role("button", name="Retry").click()


def test_progress_through_a_long_prompt(page):
    ask(page, "endless.gguf", "1" * 60_000, waits=False)
    page.get_by_text("Reading the prompt").wait_for()
    assert page.locator("progress[value]").is_visible()


def test_a_picture_with_settings_and_its_export(page, seeing):
    images = [drawn(seed=1), drawn(seed=2)]
    with Model.load(seeing) as model:
        system = [{"role": "system", "content": "S"}]
        question = [{"type": "image", "image": image} for image in images]
        question = {"role": "user", "content": [*question, {"type": "text", "text": "what"}]}
        expected = model.chat([*system, question]).result().text
    page.click("#settings-toggle")
    page.fill("#system", "S")
    page.fill("#temperature", "0")
    page.focus("#prompt")
    page.evaluate(PASTE, in_base64(images[0]))
    page.locator("#attachments img").wait_for()
    upload = {"name": "a.png", "mimeType": "image/png", "buffer": saved(images[1])}
    page.set_input_files("#files", upload)
    page.locator("#attachments img").nth(1).wait_for()

    ask(page, "markdown.gguf", "what", waits=False)  # The refused message comes back.
    page.locator("#notice", has_text="cannot see").wait_for()
    assert (page.input_value("#prompt"), page.locator("#attachments img").count()) == ("what", 2)
    ask(page, seeing.name, "what")
    page.reload()
    page.locator("article.user img").nth(1).wait_for()
    path = exported(page)
    _, asked, answered = json.loads(path.read_text("utf-8"))
    assert (
        base64.b64decode(asked["content"][1]["image_url"]["url"].split(",")[1]) == upload["buffer"]
    )
    assert answered == {"role": "assistant", "content": expected}
    assert "loaded 3 messages" in invoke("chat", seeing, stdin=f"/load {path}\n".encode()).stderr


def test_what_a_model_or_a_user_writes_stays_text(page):
    ask(page, "<b>hostile.gguf", HOSTILE[0])
    for _ in range(2):
        assert HOSTILE[0].strip() in page.locator("article.assistant").inner_text()
        assert not page.locator("#messages :is(script, img, svg, iframe), b").count()
        links = page.locator("#messages a").all()
        assert [link.get_attribute("href") for link in links] == ["http://127.0.0.1:9/leak"]
        assert page.evaluate("window.ran") is None
        page.reload()


def test_any_text_renders(page):
    """Every prefix of a seeded jumble of marks, as a stream would show it, keeps all its words."""
    lost = page.evaluate(
        """async () => {
        const { render } = await import("./page/markdown.js");
        const marks = "*,**,_,`,~~,\\n,\\n\\n,- ,1. ,> ,# ,  ,|,---,[,],\\\\".split(",");
        let seed = 1;
        const below = (count) => (seed = (seed * 48271) % 2147483647) % count;
        for (let round = 0; round < 300; round++) {
            const box = document.createElement("div");
            let text = "";
            for (let step = 0; step < 40; step++) {
                text += below(3) ? marks[below(marks.length)] : "w";
                render(box, text);
                const count = (shown) => shown.split("w").length;
                if (!text.match(/```|~~~/) && count(box.textContent) !== count(text)) return text;
            }
        }
        for (const mark of marks) {
            render(document.createElement("div"), (mark + "w").repeat(5000) + mark.repeat(5000));
        }
    }"""
    )
    assert lost is None


def test_a_phone_in_the_dark(page):
    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    light = background()
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 320, "height": 600})
    ask(page, "markdown.gguf", "w" * 200)
    assert background() != light
    assert page.evaluate("[document.body, scroller].every((box) => box.scrollWidth <= 320)")
    page.click("#menu")
    page.keyboard.press("Enter")
    assert page.locator("#welcome").is_visible()
