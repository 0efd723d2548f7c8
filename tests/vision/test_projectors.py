"""Finding a model's projector, and refusing another's."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest

import mock_hub
from jmodels_cli import JModelsError, Model
from random_model import as_type, write_model
from random_projector import add_markers, write_projector
from support import assert_refused, assert_same_bits, invoke
from tiny_seeing import SEEING, answer_logits, drawn, saved, write_seeing

# Each family's names in Ollama's files, from those in llama.cpp's.
QWEN_BLOCKS = {r"\.ln(\d)": r".norm\1", "ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}
QWEN3 = QWEN_BLOCKS | {
    "v.post_ln": "v.merger.norm",
    r"mm\.0": "v.merger.linear_fc1",
    r"mm\.2": "v.merger.linear_fc2",
    "patch_embd": "patch_embed",
    "position_embd": "pos_embed",
    r"deepstack\.0": "deepstack_merger.0",
    r"deepstack\.2": "deepstack_merger.1",
    r"\.fc(\d)": r".linear_fc\1",
}
FRAMES = {r"patch_embd\.weight\.1": "patch_embd_1.weight", r"embd\.weight$": "embd_0.weight"}
OLLAMA = {
    "qwen3": QWEN3,
    "qwen3.5": QWEN3,
    "qwen2.5": FRAMES | {"v.post_ln": "v.merger.ln_q", r"mm\.(\d)": r"v.merger.mlp.\1"},
    "glm": FRAMES,
    "gemma4": {},
    "gemma3": {
        "patch_embd": "patch_embedding",
        "position_embd": "position_embedding",
        "post_ln": "post_layernorm",
        r"\.ln(\d)": r".layer_norm\1",
        "attn_out": "attn_output",
        "ffn_up": "mlp.fc1",
        "ffn_down": "mlp.fc2",
        r"^mm\.": "mm.mm_",
    },
    "pixtral": {
        "patch_embd": "patch_conv",
        "pre_ln": "encoder_norm",
        "ln1": "attn_norm",
        "ln2": "ffn_norm",
        r"mm\.(\d)": r"mm.linear_\1",
        "input_norm": "norm",
        "patch_merger": "patch_merger.merging_layer",
    },
}


def logits_of(path, patch, **settings):
    with Model.load(path, **settings) as model:
        return answer_logits(model, "what", patch, images=[drawn()])[0]


@pytest.fixture
def picture(tmp_path):
    (tmp_path / "p.png").write_bytes(saved(drawn()))
    return tmp_path / "p.png"


@pytest.mark.parametrize("name", OLLAMA)
def test_inside_an_ollama_file(tmp_path, monkeypatch, name):
    shape, tower = SEEING[name]
    vision = {}
    apart = write_seeing(
        tmp_path / "apart", name, "F32", None, lambda k, t: vision.update(k=k.copy(), t=t)
    )
    own = {k.removeprefix("clip.vision."): v for k, v in vision["k"].items() if ".vision." in k}
    tensors = dict(vision["t"])
    if name.startswith("qwen3"):
        frames = np.stack([tensors["v.patch_embd.weight"], tensors.pop("v.patch_embd.weight.1")], 2)
        tensors["v.patch_embd.weight"] = frames.reshape(-1, 2, 4, 4)
        own["shortest_edge"] = own.pop("image_min_pixels")
        own |= {"deepstack_visual_indexes": [0, 2]} if tower.deep_blocks else {}
    if name == "qwen2.5":
        own["fullatt_block_indexes"] = [own.pop("n_wa_pattern") - 1]
    if name == "pixtral":
        for key in filter(re.compile(r"attn_[qk]").search, tensors):
            tensors[key] = tensors[key].reshape(4, -1, 2, 96).swapaxes(1, 2).reshape(96, 96)
        del tensors["v.token_embd.img_break"]

    def edit(keys, found):
        add_markers(keys, tower.kind)
        keys |= {f"{shape.architecture}.vision.{key}": value for key, value in own.items()}
        if name == "qwen3":
            del keys["qwen3vl.n_deepstack_layers"]
            keys["qwen3vl.mrope_sections"] = keys.pop("qwen3vl.rope.dimension_sections")[:3]
        if name == "gemma3":
            keys["tokenizer.ggml.add_space_prefix"] = True
        for key, values in tensors.items():
            for old, new in OLLAMA[name].items():
                key = re.sub(old, new, key)
            found[key] = values

    within = write_model(tmp_path / "sha256-0", shape, as_type("F32"), edit)
    found, expected = logits_of(within, monkeypatch), logits_of(apart, monkeypatch)
    np.testing.assert_allclose(found, expected, atol=5e-3 if name == "pixtral" else 0)
    assert json.loads(invoke("info", within, "--json").stdout)["sees"]


def test_old_files_exchange_two_names(tmp_path, monkeypatch):
    def exchange(_, tensors):
        other = {"up": "down", "down": "up"}
        renamed = {
            re.sub("(?<=ffn_)(up|down)", lambda m: other[m[0]], k): v for k, v in tensors.items()
        }
        tensors.update(renamed)

    old = write_seeing(tmp_path / "old", "qwen2.5", edit_projector=exchange)
    assert_same_bits(
        logits_of(old, monkeypatch), logits_of(write_seeing(tmp_path, "qwen2.5"), monkeypatch)
    )


@pytest.mark.parametrize(
    ("model", "other", "words"),
    [
        ("gemma3", "gemma4", "of the kind gemma4v"),
        ("qwen3.5", "qwen3", "feeds 3 layers"),
        ("idefics3", "pixtral", "no token [IMG_END]"),
    ],
)
def test_another_models_projector(tmp_path, picture, model, other, words):
    path = write_seeing(tmp_path, model)
    wrong = write_projector(tmp_path / "wrong.gguf", SEEING[other][1], as_type("F16"))
    assert_refused(
        invoke("run", path, "--mmproj", wrong, "--image", picture), "another model", words
    )
    assert_refused(invoke("run", path, "--mmproj", path, "--image", picture), "not a projector")
    assert_refused(invoke("run", wrong, "hi"), "is a projector", "--mmproj")


def test_beside_the_file(tmp_path, tiny, picture):
    path = write_seeing(tmp_path, "gemma3")
    arguments = "--image", picture, "hi", "-n", 3, "-q"
    assert invoke("run", path, *arguments).returncode == 0
    # Another model of the same shape does not take this one's.
    twin = tmp_path / "gemma3-tuned-Q8_0.gguf"
    stranger = tmp_path / "stranger.gguf"
    for copy in twin, stranger:
        copy.write_bytes(path.read_bytes())
    assert_refused(invoke("run", stranger, *arguments), "cannot see pictures", "--mmproj")
    assert "does not see" in invoke("info", stranger).stdout
    (tmp_path / "mmproj-gemma3-Q8_0.gguf").rename(tmp_path / "mmproj-model-f16.gguf")
    assert invoke("run", twin, *arguments).returncode == 0
    assert_refused(invoke("run", tiny(), *arguments), "cannot see pictures")


def test_a_damaged_projector_costs_only_pictures(tmp_path):
    def spoil(_, tensors):
        tensors["v.blk.1.ln2.weight"][3] = np.nan

    with Model.load(write_seeing(tmp_path, "lfm2", edit_projector=spoil)) as model:
        for _ in range(2):
            with pytest.raises(JModelsError, match="not finite"):
                model.chat("hi", images=[drawn()]).result()
        assert model.chat("hi", max_tokens=1).result().prompt_tokens


def test_a_hub_models_projector_comes_with_its_first_picture(hub, tmp_path, monkeypatch, picture):
    path = write_seeing(tmp_path / "made", "gemma3")
    projector = (path.parent / "mmproj-gemma3-Q8_0.gguf").read_bytes()
    files = {
        "g-Q8_0.gguf": path.read_bytes(),
        "mmproj-F16.gguf": projector,
        "mmproj-F32.gguf": projector,
    }
    monkeypatch.setitem(mock_hub.REPOSITORIES, "acme/sees", list(files))
    hub.contents |= files
    assert "it sees them" in invoke("info", "acme/sees").stdout
    assert invoke("run", "acme/sees", "hi", "-n", 1).returncode == 0
    assert [name for name, _ in hub.downloads] == ["g-Q8_0.gguf"]
    for _ in range(2):
        hub.requests.clear()
        assert invoke("run", "acme/sees", "--image", picture, "-n", 1).returncode == 0
    assert not hub.requests and hub.downloads[1:] == [("mmproj-F16.gguf", 0)]
    listed = {row["kind"]: row["name"] for row in json.loads(invoke("list", "--json").stdout)}
    assert (listed["gguf"], listed["projector"]) == ("acme/sees:Q8_0", "acme/sees")
    invoke("rm", "acme/sees")
    assert not list((tmp_path / "hub").glob("models--*"))
    assert invoke("pull", "--mmproj", "acme/sees").returncode == 0 and len(hub.downloads) == 4


def test_text_imports_nothing_for_pictures(tmp_path):
    code = (
        "import sys, jmodels_cli as j; j.Model.load(sys.argv[1]).chat('hi', max_tokens=1).result()"
    )
    code += "; assert not [m for m in sys.modules if m.startswith(('PIL', 'jmodels_cli.vision'))]"
    subprocess.run([sys.executable, "-c", code, write_seeing(tmp_path, "gemma3")], check=True)
