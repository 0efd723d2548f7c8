"""The manual's links lead somewhere, its commands run, and its configuration loads."""

import re
import shlex
import shutil

import click
import pytest

from jmodels_cli.commands import main
from serving import serving
from support import PROJECT, invoke
from tiny_adapters import write_adapter
from tiny_seeing import drawn, write_seeing

PAGES = [PROJECT / "README.md", PROJECT / "CHANGELOG.md", *sorted(PROJECT.glob("docs/*.md"))]
PAGES.remove(PROJECT / "docs/reference.md")
# These take long, or need safetensors, the hub or a cluster. They are only parsed.
PARSED = re.compile(r"--ray|my-\w+/|run2/|^bench .*(4096|sme)|^rm |^pull ")


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text("utf-8"))


def commands():
    for page in PAGES:
        for line in "".join(blocks(page, "sh")).splitlines():
            if found := re.search(r"(?:^|\| |venv/bin/)jmodels (.*?)(?: &|\s+#.*)?$", line):
                yield found[1]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target in re.findall(r"\]\(([\w./#-]+)\)", page.read_text("utf-8")):
        name, _, anchor = target.partition("#")
        other = page.parent / name if name else page
        assert other.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", other.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.fixture(scope="module")
def files(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    for name in "model", "base":
        shutil.copy(tiny(), folder / f"{name}.gguf")
    for name in "mine-F16", "model-F16", "model-Q4_K_M":
        shutil.copy(tiny("llama", "F16"), folder / f"{name}.gguf")
    write_adapter(folder / "adapter.gguf", "llama")
    for name in "notes", "report", "book", "mail", "passages", "sample", "text":
        (folder / f"{name}.txt").write_text("The rain in Spain.\n" * 100)
    for name in "sign", "page":
        drawn().save(folder / f"{name}.png")
    (folder / "sums.gbnf").write_text('root ::= "1+1"')
    (folder / "requests.jsonl").write_text(blocks(PROJECT / "docs/batch.md", "json")[0])
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("line", dict.fromkeys(commands()))
def test_commands(tiny, files, tmp_path, monkeypatch, line):
    """Tiny models stand in for the real ones."""
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JMODELS_CACHE_DIR", str(tmp_path / "cache"))
    name, *words = shlex.split(line)
    if PARSED.search(line) or "--imatrix" in words:
        command = main.commands[name]
        # A command keeps the help flags of its first context, so later tests need main's here.
        context = click.Context(command, **main.context_settings)
        assert command.make_parser(context).parse_args(words)[1] == []
        return
    if "--image" in words:
        words[0] = write_seeing(tmp_path, "qwen3.5")
    stand_in = tiny({"embed": "bert", "rerank": "bert-reranker"}.get(name, "llama"))
    words = [stand_in if re.fullmatch(r"[\w-]+/[\w.:-]+", str(word)) else word for word in words]
    if name == "serve":
        with serving(*dict.fromkeys(words), "--port", 0) as server:
            assert server.ask("/v1/models")[0] == 200
        return
    short = ["-n", 20] if name in ("run", "chat") else []
    done = invoke(name, *words, *short, stdin=b"Hi\n")
    assert done.returncode == 0, done.stderr


def test_the_configuration(tiny, tmp_path):
    [text] = blocks(PROJECT / "docs/library.md", "toml")
    (tmp_path / "c.toml").write_text(re.sub(r'model = ".*"', lambda _: f"model = '{tiny()}'", text))
    with serving(tiny(), "--config", tmp_path / "c.toml") as server:
        assert "pirate" in server.ask("/api/show", {"model": "pirate"})[1]["system"]
