"""SmolVLM and granite-docling, by their hub names, against transformers and llama.cpp.

A picture is up to 17 tiles, which take both sides half a minute. JMODELS_TEST_PICTURES=10 tries all
ten, where the default is the quickest.
"""

import os

import pytest
from PIL import Image, ImageDraw, ImageFont

from jmodels_cli import JModelsError, Model
from jmodels_cli.store.resolving import find_source
from reference import mean_kl
from support import invoke, llama_cpp, require
from tiny_seeing import answer_logits, prompt_of

SMOLVLM, DOCLING = "HuggingFaceTB/SmolVLM-256M-Instruct", "ibm-granite/granite-docling-258M"
QUESTIONS = {SMOLVLM: "What does the text say?", DOCLING: "Convert this page to docling."}
SIZES = [(900, 200), (211, 901), (640, 300), (333, 777), (1500, 260), (800, 600), (97, 41)]
SIZES += [(3001, 700), (512, 512), (1240, 1754)]
WORDS = [
    "OPEN",
    "River",
    "Exit",
    "Coffee",
    "Total",
    "Winter",
    "Stop",
    "Library",
    "Garden",
    "Report",
]
CHOSEN = range(int(os.environ.get("JMODELS_TEST_PICTURES", 1)))


def page(index, name=SMOLVLM):
    """A word, and on every other page a table below it. docling takes a large word for a logo, so
    it gets a line of print."""
    width, height = SIZES[index]
    image = Image.new("RGB", (width, height), ("white", "ivory", "lightblue")[index % 3])
    pen, unit = ImageDraw.Draw(image), min(width // 6, height // 3)
    line, size = WORDS[index], unit
    if name == DOCLING:
        line, size = f"{line} is the first word.", max(8, min(unit // 3, width // 16))
    pen.text((unit // 2, unit // 4), line, "black", ImageFont.load_default(size))
    for at, cell in enumerate(["Item", "Price", "Tea", "42"] * (index % 2)):
        left, top = unit // 2 + at % 2 * 2 * unit, 3 * unit // 2 + at // 2 * 2 * unit // 3
        pen.rectangle((left, top, left + 2 * unit, top + 2 * unit // 3), outline="black", width=2)
        pen.text((left + unit // 5, top), cell, "black", ImageFont.load_default(unit // 2))
    return image


@pytest.fixture(scope="module", params=QUESTIONS)
def name(request):
    try:
        find_source(request.param)
    except JModelsError as error:
        require(False, str(error))
    return request.param


def test_against_transformers(transformers, monkeypatch, name):
    import torch

    processor = transformers.AutoProcessor.from_pretrained(name)
    theirs = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    question = QUESTIONS[name]
    message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
    text = processor.apply_chat_template([message], add_generation_prompt=True)
    with Model.load(f"{name}:F16") as model, Model.load(f"{name}:Q8_0") as quantized:
        for index in CHOSEN:
            images = [page(index, name)]
            inputs = processor(text=text, images=images, return_tensors="pt")
            ids = inputs["input_ids"][0].tolist()
            rows = [-1 if token == theirs.config.image_token_id else token for token in ids]
            assert prompt_of(model, question, images).tokens == rows

            settings = {"images": images, "max_tokens": 40, "ignore_eos": False}
            found, result = answer_logits(model, question, monkeypatch, **settings)
            whole = torch.tensor([ids + result.token_ids[: len(found) - 1]])
            with torch.no_grad():
                logits = theirs(input_ids=whole, pixel_values=inputs["pixel_values"]).logits
            distance = mean_kl(logits[0, -len(found) :].numpy(), found)
            reading = quantized.chat(question, **settings).result().text
            print(name, SIZES[index], len(ids), f"{distance:.1e}", ascii([result.text, reading]))
            assert distance < 1e-4
            for word in WORDS[index], "Tea":
                assert (word.lower() in reading.lower()) == (word.lower() in result.text.lower())
            assert index or WORDS[0] in reading


def test_llama_cpp_reads_what_convert_writes(tmp_path):
    assert invoke("convert", SMOLVLM, tmp_path / "smol.gguf").returncode == 0
    page(0).save(tmp_path / "p.png")
    files = "-m", tmp_path / "smol.gguf", "--mmproj", tmp_path / "mmproj-smol.gguf"
    asked = "--image", tmp_path / "p.png", "-p", QUESTIONS[SMOLVLM], "-n", 12, "--temp", 0
    assert "open" in llama_cpp("llama-mtmd-cli", *files, *asked, "--no-warmup").lower()
