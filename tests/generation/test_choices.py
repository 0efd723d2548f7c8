"""Answers that are one of several choices, match an expression, or follow a grammar."""

import csv
import io
import json
import math
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jmodels_cli import JModelsError, Model
from jmodels_cli.chat.templates import Chat
from jmodels_cli.generation.loop import Generation
from random_model import CHAT_TEMPLATE
from scripted import function, saying
from support import PROJECT, assert_refused, invoke

HI = [{"role": "user", "content": "the rain"}]
LABELS = ["a", "a b", "a b c", "to", "é"]


@pytest.fixture(scope="module")
def model(tiny):
    with Model.load(tiny()) as model:
        yield model


def chance(model, prompt, text, ends=()):
    """Computes the probability of a text, and then of an end, from `logits` alone."""
    tokens = model._loaded.tokenizer.encode_fragment(text)
    logits = model.logits([*prompt, *tokens])[len(prompt) - 1 :].astype(np.float64)
    rows = np.exp(logits[:, : len(model._loaded.tokenizer.vocabulary)])
    rows /= rows.sum(axis=1, keepdims=True)
    whole = math.prod(row[token] for row, token in zip(rows, tokens, strict=False))
    return whole * (rows[-1][list(ends)].sum() if ends else 1)


@pytest.mark.parametrize("name", ["llama", "llama3", "gemma3", "qwen35", "qwen35-mtp"])
def test_each_choice_is_scored_whole_with_the_end_of_the_turn(tiny, name):
    with Model.load(tiny(name)) as model:
        prompt = model._loaded.chat_format.encode(Chat(HI))
        ends = model._loaded.tokenizer.vocabulary.ends | prompt.syntax.ends
        space = " " * prompt.syntax.strips_space
        weights = np.array([chance(model, prompt.tokens, space + text, ends) for text in LABELS])
        result = model.chat(HI, choices=LABELS).result()
        after = model.chat([*HI, result.message, *HI], max_tokens=4, logprobs=0).result()
    assert list(result.choice_probabilities) == LABELS
    assert list(result.choice_probabilities.values()) == pytest.approx(
        weights / weights.sum(), 1e-4
    )
    assert (result.text, result.finish_reason) == (LABELS[weights.argmax()], "stop")
    with Model.load(tiny(name), isa="scalar", batch_size=2, threads=1) as other:
        options = {"prompt_cache": False, "speculate": False}
        again = other.chat(HI, choices=LABELS, **options).result()
        assert again.choice_probabilities == result.choice_probabilities
        # What was tried has left nothing in the cache.
        fresh = other.chat([*HI, result.message, *HI], max_tokens=4, logprobs=0, **options)
        assert fresh.result().logprobs == after.logprobs


@pytest.mark.parametrize("name", ["gemma3", "qwen35"])
def test_choices_beside_other_requests_drafts_and_aborts(tiny, name):
    prompts = ["1" * count for count in range(90, 130, 4)]  # Some choices cross into a new page.
    labels = [*LABELS, "2" * 40]
    with Model.load(tiny(name)) as alone:
        options = {"choices": labels, "prompt_cache": False, "speculate": False}
        expected = [alone.chat(prompt, **options).result() for prompt in prompts]
    with Model.load(tiny(name), draft=tiny(name)) as model, ThreadPoolExecutor(2) as threads:
        others = model.chat(prompts[0], choices=labels), model.chat("a", ignore_eos=True)
        endings = [threads.submit(stream.result) for stream in others]
        others[0].abort()
        found = model.batch(prompts, choices=labels, parallel=4)
        others[1].abort()
        for ending in endings:
            ending.result()  # It would raise a failure.
    for result, reference in zip(found, expected, strict=True):
        assert result.choice_probabilities == reference.choice_probabilities
        assert result.text == reference.text


def test_after_a_plain_prompt_a_choice_keeps_what_no_longer_one_takes(model):
    prompt = model.tokenize("the rain")
    whole = {text: chance(model, prompt, text) for text in LABELS}
    weights = whole | {"a": whole["a"] - whole["a b"], "a b": whole["a b"] - whole["a b c"]}
    expected = {text: weight / sum(weights.values()) for text, weight in weights.items()}
    found = model.generate(prompt, choices=LABELS).result().choice_probabilities
    assert found == pytest.approx(expected, 1e-4)


def test_a_temperature_draws_a_choice_by_its_probability(model):
    labels = ["a", "e", "t"]
    results = [model.chat(HI, choices=labels, temp=1, seed=n).result() for n in range(300)]
    counts = Counter(result.text for result in results)
    for label, share in results[0].choice_probabilities.items():
        assert counts[label] / 300 == pytest.approx(share, abs=0.1)


def test_choices_and_expressions_begin_after_the_thinking(tmp_path):
    path = saying(tmp_path / "m", "Hm", template=CHAT_TEMPLATE + "{# </think> #}")
    messages = [*HI, {"role": "assistant", "content": "", "reasoning_content": "So"}]
    with Model.load(path) as model:
        chat = Chat(messages, thinking_budget=3, constrains_answer=True, continues=True)
        prompt = model._loaded.chat_format.encode(chat)
        chosen = Generation(model._loaded, prompt, {"choices": ["yes", "no"]}).result()
        matched = Generation(model._loaded, prompt, {"regex": "[0-9]{3}"}).result()
        cut = Generation(model._loaded, prompt, {"choices": ["yes"], "max_tokens": 2}).result()
        assert "</think>\n\n" in model.detokenize(chosen.token_ids)
    assert chosen.text == max(chosen.choice_probabilities, key=chosen.choice_probabilities.get)
    assert re.fullmatch("[0-9]{3}", matched.text)
    assert (cut.finish_reason, cut.choice_probabilities) == ("length", None)


@pytest.mark.parametrize("name", ["llama", "llama3"])
@pytest.mark.parametrize(
    ("option", "given", "pattern"),
    [
        ("regex", r"\d{3}-[a-c]{2}|é/x", r"[0-9]{3}-[a-c]{2}|é/x"),
        ("regex", r"^ (?:yes|no)$", " (yes|no)"),
        ("regex", r"(?i)ab<think>", "(?i)ab<think>"),
        (
            "grammar",
            'root ::= "[" n ("," n){0,2} "]"\r\nn ::= [0-9]  # One "digit".',
            r"\[\d(,\d){0,2}]",
        ),
        ("grammar", 'root ::= w w "a"\nw ::= [a-b]{1,2}', "[ab]{2,4}a"),
        ("grammar", 'root ::= "x." .\n  | "#" [.#]', r"(?s)x\..|#[.#]"),
        ("grammar", 'root ::= "(" root ")" | "x"', r"\(*x\)*"),
        ("grammar", 'start: WORD "!"\nWORD: /[a-z]{2}/', "[a-z]{2}!"),
    ],
)
@pytest.mark.slow
def test_an_answer_follows_its_expression_or_grammar(tiny, name, option, given, pattern):
    with Model.load(tiny(name)) as model:
        for seed in range(5):
            options = {option: given, "temp": 1, "seed": seed, "max_tokens": 200}
            for result in (
                model.chat(HI, **options).result(),
                model.generate("a", **options).result(),
            ):
                assert result.finish_reason == "stop"
                assert re.fullmatch(pattern, result.text)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"choices": []}, "1 to 1024 strings"),
        ({"choices": "ab"}, "1 to 1024 strings"),
        ({"choices": ["a", ""]}, "must not be empty"),
        ({"choices": ["a", 1]}, "must be a string"),
        ({"choices": ["a " * 9000]}, "the context has room"),
        ({"choices": ["a"], "regex": "a"}, "cannot be given together"),
        ({"choices": ["a"], "tools": [function("f")]}, "together with tools"),
        ({"regex": "a)(b"}, "the regex cannot be enforced"),
        ({"regex": "(?=a)b"}, "looks ahead"),
        ({"regex": "((a{999}){999}){999}"}, "repeats too often"),
        ({"regex": "(" * 5000 + ")" * 5000}, "the regex cannot be"),
        ({"grammar": 'root ::= "a" b'}, "Rule 'b' not found"),
        ({"grammar": 'root ::= ("a"'}, "at line 1"),
        ({"grammar": "start: ("}, "the grammar is not valid"),
        ({"grammar": ""}, "the grammar is not valid"),
        ({"grammar": "start: <|im_start|>"}, "the grammar is not valid"),
        ({"grammar": "a" * (1 << 21)}, "over the limit"),
        ({"grammar": "root ::= " + "(" * 9999 + '"a"' + ")" * 9999}, "cannot be compiled"),
        (
            {"grammar": "start: r0\n" + "".join(f'r{n}: "a" r{n + 1}\n' for n in range(30000))},
            "the grammar",
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_constraint_gets_one_line_before_any_work(model, options, words):
    with pytest.raises(JModelsError, match=re.escape(words)):
        model.chat(HI, **options)


def test_run(tiny, model, tmp_path):
    def run(*options):
        return invoke("run", tiny(), "the rain", *options)

    report = json.loads(run("--choice", "a", "--choice", "a b", "--json").stdout)
    expected = model.chat(HI, choices=["a", "a b"]).result()
    assert (report["text"], report["choice_probabilities"]) == (
        expected.text,
        expected.choice_probabilities,
    )
    assert re.fullmatch(r"[0-9]{4}\n", run("--regex", "[0-9]{4}").stdout)
    (grammar := tmp_path / "g").write_text('root ::= "é"\r\n', "utf-16")
    assert run("--grammar", grammar).stdout == "é\n"
    assert_refused(run("--grammar", tmp_path / "none"), "none")
    assert "the answer is incomplete" in run("--regex", "a{99}", "-n", 2).stderr
    assert "only one of" in run("--regex", "a", "--choice", "a").stderr


def test_the_example_labels_a_csv_files_rows_in_their_order(tiny, model, tmp_path):
    texts = ["the rain " * 20, 'é, "and"\nso', "", "no"]
    with (path := tmp_path / "in.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([("text", "id"), *zip(texts, "1234", strict=True)])
    command = [sys.executable, PROJECT / "docs/classify.py", tiny(), path, "text", "a", "e"]
    output = subprocess.run(command, capture_output=True, check=True).stdout.decode()
    rows = list(csv.DictReader(io.StringIO(output, newline="")))
    assert [(row["text"], row["id"]) for row in rows] == list(zip(texts, "1234", strict=True))
    for row in rows:
        question = "Which of these is the text above: a, e? Answer with that alone."
        alone = model.chat(f"{row['text']}\n\n{question}", choices=["a", "e"]).result()
        assert row["label"] == alone.text
        assert float(row["p(e)"]) == pytest.approx(alone.choice_probabilities["e"], abs=1e-4)
