"""Files as people save them, in any locale, give the results of clean ones."""

import json
import shutil

import pytest

from jmodels_cli import Model
from random_model import CHAT_TEMPLATE
from raw_folder import RawFolder
from support import invoke, jmodels

SCHEMA = json.dumps({"enum": ["é", "中"]}, indent=1, ensure_ascii=False)
BODY = {"prompt": "é 中", "max_tokens": 4}
LINE = json.dumps({"custom_id": "é", "url": "/v1/completions", "body": BODY}, ensure_ascii=False)


def on_windows(text):
    return text.replace("\n", "\r\n").encode("utf-8-sig")


def results(model, folder, save, env):
    folder.mkdir()
    model = shutil.copy(model, folder)
    prompt, schema, requests, out = (folder / name for name in ("prompt", "schema", "in", "out"))
    for path, text in (
        (prompt, "café\n\n中\n"),
        (schema, f"\n{SCHEMA}\n"),
        (requests, f"\n{LINE}\n\n"),
    ):
        path.write_bytes(save(text))
    runs = [
        jmodels("run", model, "-f", prompt, "-p", "ü", "--json-schema", schema, "-q", env=env),
        jmodels("tokenize", model, stdin=prompt.read_bytes(), env=env),
        jmodels("batch", model, requests, "--output", out, env=env),
        jmodels("info", model, env=env),
    ]
    assert [done.returncode for done in runs] == [0] * 4, [done.stderr for done in runs]
    return (
        runs[0].stdout,
        runs[1].stdout,
        json.loads(out.read_bytes())["response"]["body"]["choices"],
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "env", [{"LC_ALL": "C"}, {"LC_ALL": "C", "PYTHONUTF8": "0"}], ids=["C", "ASCII"]
)
def test_prompts_schemas_and_requests(tiny, tmp_path, env):
    clean = results(tiny(), tmp_path / "clean", str.encode, {"PYTHONUTF8": "1"})
    assert json.loads(clean[0]) in ("é", "中")
    assert results(tiny(), tmp_path / "Mes modèles", on_windows, env) == clean


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.slow
def test_a_byte_order_mark_wherever_text_is_read(tiny, tmp_path, encoding):
    texts = {
        "prompt": "café\n\n中 the rain\n" * 3,
        "schema": SCHEMA,
        "template": CHAT_TEMPLATE,
        "template.json": json.dumps({"chat_template": CHAT_TEMPLATE}, indent=1),
        "saved": json.dumps([{"role": "user", "content": "é"}], indent=1, ensure_ascii=False),
    }
    prompt, schema, template, config, saved = map(tmp_path.joinpath, texts)

    def outputs(save):
        for name, text in texts.items():
            (tmp_path / name).write_bytes(save(text))
        typed = save(f"/load {saved}\n/file {prompt}\né\n")
        runs = [
            invoke("run", tiny(), "-f", prompt, "--json-schema", schema),
            invoke("run", tiny(), "--show-prompt", "--chat-template", template, stdin=save("é\n")),
            invoke("run", tiny(), "--show-prompt", "--chat-template", config, "-f", prompt),
            invoke("chat", tiny(), "-n", 6, "--ignore-eos", stdin=typed),
            invoke("tokenize", tiny(), "-f", prompt),
            invoke("perplexity", tiny(), "-c", 8, stdin=prompt.read_bytes()),
        ]
        assert [done.stderr for done in runs if done.returncode] == []
        return [done.stdout for done in runs]

    marked = outputs(lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode(encoding))
    assert marked == outputs(str.encode)


def test_a_template_beside_safetensors(tmp_path):
    def prompt_tokens(name, save):
        del (model := RawFolder.make()).files["tokenizer_config.json"]["chat_template"]
        (model.write(tmp_path / name) / "chat_template.jinja").write_bytes(save(CHAT_TEMPLATE))
        with Model.load(tmp_path / name) as loaded:
            return (
                loaded.chat([{"role": "user", "content": "é"}], max_tokens=0).result().prompt_tokens
            )

    assert prompt_tokens("modèle", on_windows) == prompt_tokens("clean", str.encode)
