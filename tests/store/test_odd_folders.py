"""Folders as people really save them: with added tokens, other formats, prompts and adapters."""

import json
import random

import numpy as np
import pytest

from jmodels_cli import JModelsError, Model
from jmodels_cli.store.conversions import stored_conversions
from jmodels_cli.store.convert import cached
from raw_folder import VOCABULARY, WEIGHTS, WIDTH, RawFolder, encoder_folder, peft_adapter
from support import assert_refused, assert_same_bits, invoke

FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
ADDED = {
    "<|label_1|>": {},
    "<l>": {"lstrip": True},
    "<r>": {"rstrip": True},
    "ab": {"single_word": True},
}
QUESTION = [{"role": "user", "content": "Rain?"}]


def with_added_tokens():
    folder = RawFolder.make()
    tokenizer = folder.files["tokenizer.json"]
    tokenizer["added_tokens"] = [FLAGS | entry for entry in tokenizer["added_tokens"]] + [
        FLAGS | rules | {"id": token, "content": content}
        for token, (content, rules) in enumerate(ADDED.items(), len(tokenizer["model"]["vocab"]))
    ]
    return folder


def test_added_tokens_and_nfc_are_as_the_tokenizers_package_has_them(transformers, tmp_path):
    from tokenizers import Tokenizer

    folder = with_added_tokens()
    spec = folder.files["tokenizer.json"]
    spec["normalizer"] = {"type": "NFC"}
    spec["pre_tokenizer"] = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    theirs = Tokenizer.from_str(json.dumps(spec | {"post_processor": None}))
    pieces = [*ADDED, "<s>", *" \n\xa0\x1c_-x7\xe9e\u0301\u0323\u1100\u1161\u212b\u1ac0"]
    pieces += ["\U00011935\U00011930", "\U00011099\U000110ba"]
    generator = random.Random(0)
    with Model.load(folder.write(tmp_path)) as model:
        for _ in range(3000):
            text = "".join(generator.choices(pieces, k=generator.randrange(7)))
            assert model._loaded.tokenizer.encode(text, True, bos=False) == theirs.encode(text).ids


def test_only_special_tokens_print_nothing(tmp_path):
    folder = with_added_tokens()
    folder.files["config.json"]["vocab_size"] = 261  # The added tokens' rows come after these.
    with Model.load(folder.write(tmp_path)) as model:

        def text(token, **options):
            return (
                model.generate([5], max_tokens=2, logit_bias={token: 100}, **options).result().text
            )

        assert text(261) == "<|label_1|>" * 2
        assert (text(2), text(2, skip_special_tokens=False)) == ("", "<|im_start|>" * 2)


@pytest.mark.parametrize(
    ("config", "renamed", "words"),
    [
        ({"is_causal": False}, {}, ["attends both ways"]),
        ({"use_bidirectional_attention": True}, {}, ["attends both ways"]),
        ({"tie_word_embeddings": False}, {}, ["lack lm_head.weight"]),
        ({}, {"tokenizer.json": "tokenizer.model"}, ["has tokenizer.model", "save_pretrained"]),
        ({}, {WEIGHTS: "pytorch_model.bin"}, ["pytorch_model.bin", "save_pretrained"]),
    ],
)
def test_what_would_run_wrongly_or_not_at_all_is_named(tmp_path, config, renamed, words):
    folder = RawFolder.make()
    folder.files["config.json"] |= config
    del folder.files["model.safetensors.index.json"]
    folder.files = {renamed.get(name, name): value for name, value in folder.files.items()}
    assert_refused(invoke("run", folder.write(tmp_path), "hi"), *words)


def test_a_tied_model_may_be_saved_as_its_head(tmp_path):
    folder = RawFolder.make()
    with Model.load(folder.write(tmp_path / "a")) as model:
        expected = model.logits([5, 6])
    header = folder.files[WEIGHTS]
    header["lm_head.weight"] = header.pop("model.embed_tokens.weight")
    with Model.load(folder.write(tmp_path / "b")) as model:
        assert_same_bits(model.logits([5, 6]), expected)


def rendered(*arguments):
    return invoke("run", *arguments, "hi", "--show-prompt")


def test_a_list_of_named_templates(tmp_path):
    def saved(*names):
        folder = RawFolder.make()
        named = [
            {"name": name, "template": f"{name} {{{{ messages[0].content }}}}"} for name in names
        ]
        folder.files["tokenizer_config.json"]["chat_template"] = named
        return folder.write(tmp_path / "-".join(names))

    folder, other = saved("tool_use", "default"), saved("rag")
    assert rendered(folder).stdout.strip() == "default hi"
    assert rendered(other).stdout.strip() == "rag hi"
    chosen = "--chat-template", folder / "tokenizer_config.json"
    assert rendered(other, *chosen).stdout.strip() == "default hi"
    assert_refused(rendered(saved("a", "b")), "none named default")


def test_an_adapters_own_template_is_used(tmp_path):
    base, adapter = RawFolder.make().write(tmp_path / "base"), peft_adapter().write(tmp_path / "a")
    (adapter / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    assert rendered(base, "--lora", adapter).stdout.strip() == "Q: hi"
    with Model.load(base, lora=adapter) as model:
        assert model.count_tokens("hi") == len(model.tokenize("Q: hi"))


@pytest.mark.parametrize("change", [None, "row", "token"])
def test_an_adapter_with_other_embeddings_or_tokens_is_refused(tmp_path, change):
    base, adapter = RawFolder.make(), peft_adapter()
    table = np.frombuffer(base.data, "<f2", VOCABULARY * WIDTH).reshape(-1, WIDTH).copy()
    table[262] *= 1.1 if change == "row" else 1
    span = [len(adapter.data), len(adapter.data) + table.nbytes]
    entry = {"dtype": "F16", "shape": table.shape, "data_offsets": span}
    adapter.files["adapter_model.safetensors"][
        "base_model.model.model.embed_tokens.base_layer.weight"
    ] = entry
    adapter.data += table.tobytes()
    adapter.files["tokenizer.json"] = (with_added_tokens() if change == "token" else base).files[
        "tokenizer.json"
    ]
    done = invoke(
        "run", base.write(tmp_path / "b"), "hi", "-n", 1, "--lora", adapter.write(tmp_path / "a")
    )
    if change:
        assert_refused(done, "merge it")
    else:
        assert done.returncode == 0


def test_sentence_transformers_prompts_and_cut(tmp_path):
    folder = encoder_folder()
    with Model.load(folder.write(tmp_path / "plain")) as model:
        bare, query, passage = model.embed(["rain", "the rain", "a rain"])[:, :8]
    folder.files["config_sentence_transformers.json"] = {
        "prompts": {"query": "the ", "document": "", "passage": "a "},
        "default_prompt_name": "passage",
        "truncate_dim": 8,
    }
    with Model.load(path := folder.write(tmp_path / "prompted")) as model:
        for name, expected in (None, passage), ("query", query), ("", bare):
            assert_same_bits(model.embed("rain", prompt_name=name), expected)
        prefix = model._loaded.text_format.prefix
        hints = "search_query", "search_document", "clustering"
        assert [prefix(input_type=hint) for hint in hints] == ["the ", "a ", "a "]
        with pytest.raises(JModelsError, match="no prompt named 'q'; it has 'query'"):
            model.embed("rain", prompt_name="q")
    assert (
        json.loads(invoke("embed", path, "rain", "--prompt-name", "query").stdout) == query.tolist()
    )


def test_an_earlier_converters_file_is_kept_only_if_it_would_come_out_the_same(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("JMODELS_CACHE_DIR", str(tmp_path / "cache"))
    folder = with_added_tokens().write(tmp_path / "source")
    path = cached.converted(folder, "Q8_0", "source")
    right, inode = path.read_bytes(), path.stat().st_ino
    monkeypatch.setattr(cached, "CONVERTER_VERSION", 3)
    assert cached.converted(folder, "Q8_0", "source").stat().st_ino == inode
    path.write_bytes(right.replace(b"lstrip", b"unseen"))
    monkeypatch.setattr(cached, "CONVERTER_VERSION", 4)
    assert cached.converted(folder, "Q8_0", "source").read_bytes() == right
    assert [conversion.converter for conversion in stored_conversions()] == [4]
