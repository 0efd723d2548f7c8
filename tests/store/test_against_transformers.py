"""Models that transformers saved give transformers' logits and tokens after `convert`."""

import importlib.util
import json
import shutil

import numpy as np
import pytest

from jmodels_cli import Model
from jmodels_cli.chat.templates import Chat
from jmodels_cli.files.gguf_file import GGUFFile
from reference import mean_kl
from support import (
    assert_refused,
    invoke,
    jmodels,
    llama_cpp,
    require,
    shared_file,
    vocabulary_cases,
)
from tiny import PROMPT

SMALL = {
    "vocab_size": 32000,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.15,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
}
GEMMA = {
    "query_pre_attn_scalar": 32,
    "sliding_window": 20,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
}
CONFIGS = {
    "llama": {"rope_parameters": LLAMA3_ROPE, "attention_bias": True},
    "mistral": {},
    "gemma3_text": GEMMA,
    "qwen2": {"head_dim": 16, "tie_word_embeddings": True},
    "qwen3": {"rope_parameters": YARN, "max_position_embeddings": 512},
}


pytestmark = pytest.mark.slow  # Importing torch alone takes seconds.


@pytest.fixture(scope="module")
def tokenizer_folder(transformers, tmp_path_factory):
    """Llama 2's tokenizer.json, as transformers derives it from the public vocabulary."""
    folder = tmp_path_factory.mktemp("tokenizer")
    keys = GGUFFile(shared_file("vocab/ggml-vocab-llama-spm.gguf")).metadata.section(
        "tokenizer.ggml"
    )
    pieces = [piece.decode() for piece in keys.strings("tokens")]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    scores = dict(zip(pieces, keys.numbers("scores", None).tolist(), strict=True))
    merges = transformers.tokenization_utils_base.generate_merges(vocabulary, scores)
    transformers.LlamaTokenizer(vocabulary, merges, add_bos_token=True).save_pretrained(folder)
    return folder


def saved(transformers, tokenizer_folder, folder, kind):
    import torch

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **SMALL | CONFIGS[kind])
    )
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    shutil.copytree(tokenizer_folder, folder)
    model.save_pretrained(folder, max_shard_size="5MB")
    return model(torch.tensor([PROMPT[:100]])).logits[0].detach().numpy()


@pytest.mark.parametrize("kind", CONFIGS)
def test_logits_and_tokens(transformers, tokenizer_folder, tmp_path, kind):
    expected = saved(transformers, tokenizer_folder, tmp_path / "source", kind)
    out = tmp_path / "model.gguf"
    assert invoke("convert", tmp_path / "source", out, "--type", "f32").returncode == 0
    with Model.load(out) as model:
        assert mean_kl(expected, model.logits(PROMPT[:100])) < 1e-5
        for text, ids in vocabulary_cases("llama-spm"):
            assert model.tokenize(text) == [1, *ids]
        ours = model.generate("Hello", max_tokens=3).result().text
    theirs = llama_cpp("llama-simple", "-m", out, "-n", 3, "Hello")
    assert theirs.rstrip("\n").endswith("Hello" + ours)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"target_modules": ["q_proj", "k_proj", "embed_tokens", "lm_head"]}),
        ("gemma3_text", {"target_modules": "all-linear", "use_rslora": True}),
        (
            "qwen3",
            {
                "target_modules": "all-linear",
                "rank_pattern": {"v_proj": 2},
                "alpha_pattern": {r"layers\.1\.mlp\..*": 1},
            },
        ),
    ],
)
def test_a_peft_adapter(transformers, tokenizer_folder, tmp_path, kind, options):
    require(importlib.util.find_spec("peft"), "needs peft")
    import peft
    import torch

    plain = saved(transformers, tokenizer_folder, tmp_path / "source", kind)
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "source")
    tuned = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=6, **options))
    for name, parameter in tuned.named_parameters():
        if "lora_" in name:
            parameter.data = 0.1 * torch.randn_like(parameter)
    tuned.save_pretrained(tmp_path / "adapter")
    expected = tuned(torch.tensor([PROMPT[:100]])).logits[0].detach().numpy()
    assert (
        invoke("convert", tmp_path / "source", tmp_path / "m.gguf", "--type", "f32").returncode == 0
    )
    with Model.load(tmp_path / "m.gguf", lora=tmp_path / "adapter") as model:
        assert (
            mean_kl(expected, model.logits(PROMPT[:100])) < 1e-5 < 1e-2 < mean_kl(expected, plain)
        )


def test_a_folder_is_converted_once_and_again_when_it_changes(
    transformers, tokenizer_folder, tmp_path
):
    source = tmp_path / "source"
    saved(transformers, tokenizer_folder, source, "mistral")

    def facts():
        return json.loads(jmodels("info", source, "--json").stdout)

    first = facts()
    assert "Q8_0" in first["tensor_types"] and facts()["path"] == first["path"]
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 77}))
    assert facts()["ctx_size"] == 77

    out = tmp_path / "out" / "model.gguf"
    shard = max(source.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-10])
    assert_refused(jmodels("convert", source, out), "cut off")
    (source / "config.json").write_text(json.dumps(config | {"model_type": "mamba"}))
    assert_refused(jmodels("convert", source, out), "unknown architecture", "mamba")
    assert not list(out.parent.iterdir())


def test_smollm2_prompts_match(transformers, smollm2_folder):
    theirs = transformers.AutoTokenizer.from_pretrained(smollm2_folder)
    messages = [{"role": "user", "content": "Wie spät ist es? 12:30\n\n  ok"}]
    text = shared_file("text/wikitext-2-test-head.txt").read_text(encoding="utf-8")[:20000]
    with Model.load(smollm2_folder) as model:
        assert model.tokenize(text) == theirs.encode(text)
        expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        np.testing.assert_array_equal(
            model._loaded.chat_format.encode(Chat(messages)).tokens, expected
        )


def test_gpt2_logits_match(transformers, gpt2_folder, tmp_path):
    import torch

    assert jmodels("convert", gpt2_folder, tmp_path / "m.gguf", "--type", "F32").returncode == 0
    with Model.load(tmp_path / "m.gguf") as model:
        tokens = model.tokenize("In 1969, Neil Armstrong became the first person to")
        theirs = transformers.AutoModelForCausalLM.from_pretrained(gpt2_folder)(
            torch.tensor([tokens])
        )
        assert mean_kl(theirs.logits[0].detach().numpy(), model.logits(tokens)) < 1e-5


def test_qwens_tokenizer_json_is_recognized(transformers, tmp_path):
    keys = GGUFFile(shared_file("vocab/ggml-vocab-gpt-2.gguf")).metadata.section("tokenizer.ggml")
    vocabulary = {piece.decode(): token for token, piece in enumerate(keys.strings("tokens"))}
    merges = [tuple(merge.decode().split(" ")) for merge in keys.strings("merges")]
    theirs = transformers.Qwen2Tokenizer(vocabulary, merges)
    theirs.save_pretrained(tmp_path)
    sizes = SMALL | {"vocab_size": len(vocabulary), "hidden_size": 32, "num_hidden_layers": 1}
    config = transformers.Qwen3Config(**sizes, tie_word_embeddings=True)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    with Model.load(tmp_path) as model:
        for text, _ in vocabulary_cases("gpt-2"):
            assert model.tokenize(text) == theirs.encode(text)
