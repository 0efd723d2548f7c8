import json
import random
import re
from collections import Counter
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from jmodels_cli import JModelsError, Model
from jmodels_cli.chat.forms import GENERIC
from jmodels_cli.chat.json_schema import SchemaError
from jmodels_cli.chat.tools import Tools
from jmodels_cli.generation.constraints import Matcher
from jmodels_cli.system.sandbox import Sandbox, WorkerError
from random_model import CHAT_TEMPLATE, as_type, write_model
from schemas import ROUNDS, Validator, random_schema
from support import assert_refused, jmodels
from tiny import TINY

HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 9},
        "café": {"enum": ["thé", "中"]},
        "sizes": {
            "type": "array",
            "items": {"type": "integer", "minimum": 1, "maximum": 99},
            "maxItems": 3,
        },
    },
    "required": ["name", "café", "sizes"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_random_weights_write_valid_json(tiny, name):
    with Model.load(tiny(name)) as model:
        for seed in range(10):
            options = {"json_schema": SCHEMA, "temp": seed / 4, "seed": seed}
            for result in (
                model.chat(HI, **options).result(),
                model.generate("a", **options).result(),
            ):
                jsonschema.validate(json.loads(result.text), SCHEMA)
                assert result.finish_reason == "stop"
        assert model.chat(HI, json_schema=SCHEMA, max_tokens=3).result().finish_reason == "length"


def test_random_schemas_against_random_weights(tiny):
    counts = Counter()
    with Model.load(tiny()) as model:
        for seed in range(80 * ROUNDS):
            schema = random_schema(random.Random(seed))
            options = {"json_schema": schema, "temp": 2, "seed": seed, "max_tokens": 150}
            try:
                result = model.chat(HI, **options).result()
            except SchemaError as error:
                assert re.search("cannot be enforced|no value|leads back", str(error)), schema
                counts["refused"] += 1
                continue
            counts[result.finish_reason] += 1
            if result.finish_reason == "stop":
                Validator(schema).validate(json.loads(result.text))
    print(counts)
    assert counts["stop"] > 30


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


class Awkward(pydantic.BaseModel, extra="forbid"):
    tags: Annotated[set[Literal["a", "b"]], pydantic.Field(max_length=3)]
    path: Annotated[Path, pydantic.Field(json_schema_extra={"maxLength": 5})]
    id: pydantic.UUID4
    flags: dict[Literal["x", "y"], bool]
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]


def test_pydantic_accepts_the_answers_to_its_schemas(tiny):
    tools = [
        {"type": "function", "function": {"name": "f", "parameters": Awkward.model_json_schema()}}
    ]
    with Model.load(tiny()) as model:
        for seed in range(6):
            [call] = (
                model.chat(HI, tools=tools, tool_choice=tools[0], temp=1, seed=seed)
                .result()
                .tool_calls
            )
            Awkward.model_validate(call["function"]["arguments"])


class Order(pydantic.BaseModel):
    total: Decimal
    price: Annotated[Decimal, pydantic.Field(max_digits=5, decimal_places=2)]
    weight: Annotated[Decimal, pydantic.Field(gt=0)] | None
    sizes: Annotated[set[Literal["S", "M", "L"]], pydantic.Field(min_length=3)]


def test_pydantic_accepts_the_answers_to_a_class(tiny):
    with Model.load(tiny()) as model:
        for seed in range(8):
            text = model.chat(HI, json_schema=Order, temp=2, seed=seed).result().text
            Order.model_validate_json(text)
            assert json.loads(text).keys() == Order.model_fields.keys()
        with pytest.raises(JModelsError, match="only if Pydantic can describe it"):
            model.chat(HI, json_schema=int)


def guides_to(model, call):
    """Says whether the generic form's guidance allows a call."""
    members = {"f": {"type": "integer"}, "g": {"contains": {"const": 1}}}
    tools = [
        {"function": {"name": name, "parameters": {"properties": {"a": member}}}}
        for name, member in members.items()
    ]
    loaded = model._loaded
    matcher = Matcher(loaded.grammars.guidance(Tools.of(GENERIC, tools, None)))
    try:
        for token in loaded.tokenizer.encode_fragment(f"<tool_call>{json.dumps(call)}"):
            matcher.advance(token)
    except SchemaError:
        return False
    return True


def test_guidance_holds_each_tool_that_it_can_after_its_sandbox_has_failed(tiny, monkeypatch):
    def dying(*arguments):
        raise WorkerError("it was killed")

    with Model.load(tiny()) as model:
        with monkeypatch.context() as patch, pytest.raises(SchemaError, match="killed"):
            patch.setattr(Sandbox, "run", dying)
            guides_to(model, {})
        assert guides_to(model, {"name": "f", "arguments": {"a": 1}})
        assert not guides_to(model, {"name": "f", "arguments": {"a": "text"}})
        assert guides_to(model, {"name": "g", "arguments": {"a": "text"}})


@pytest.mark.parametrize(
    ("tail", "limits"),
    [
        (r"\d*\.?\d*$", {}),
        (r"\d*\.?\d{0,2}0*$", {"decimal_places": 2}),
        (r"(?:\d{0,3}|(?=[\d.]{1,4}0*$)\d*\.\d*0*$)", {"max_digits": 3}),
        (
            r"(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)",
            {"max_digits": 5, "decimal_places": 2},
        ),
    ],
)
def test_a_decimal_as_pydantic_2_12_describes_it(tiny, tail, limits):
    text = {"type": "string", "pattern": f"^(?!^[-+.]*$)[+-]?0*{tail}"}
    schema = {"anyOf": [{"type": "number"}, text]}
    adapter = pydantic.TypeAdapter(Annotated[Decimal, pydantic.Field(**limits)])
    with Model.load(tiny()) as model:
        for seed in range(8):
            adapter.validate_json(
                model.chat(HI, json_schema=schema, temp=2, seed=seed).result().text
            )


def test_drafts_change_nothing_under_a_schema(tiny):
    schema = {"const": ["one two three four five"] * 6}
    with Model.load(tiny()) as model:
        fast, plain = (
            model.chat(HI, json_schema=schema, speculate=on).result() for on in (True, False)
        )
    assert fast.token_ids == plain.token_ids and fast.acceptance_rate > 0.5


def test_thinking_comes_before_the_schema_and_is_free_of_it(tmp_path):
    def wants_to_stop_thinking(keys, tensors):
        keys["tokenizer.chat_template"] = CHAT_TEMPLATE + "{# </think> #}"
        keys["tokenizer.ggml.tokens"][330], keys["tokenizer.ggml.token_type"][330] = "</think>", 3
        tensors["output.bias"] = 0 * tensors["output.weight"][:, 0]
        tensors["output.bias"][330] = 5

    path = write_model(tmp_path / "m", TINY["llama3"], as_type("F16"), wants_to_stop_thinking)
    with Model.load(path) as model:
        for think in True, None:
            result = model.chat(HI, json_schema=SCHEMA, think=think, temp=1, seed=1).result()
            jsonschema.validate(json.loads(result.text), SCHEMA)
            assert bool(result.reasoning) == bool(think)


@pytest.mark.parametrize(
    "schema",
    ["{", "[]", {"type": "fish"}, {"$ref": "#/nowhere"}, {"contains": {"const": 1}}],
)
def test_a_schema_that_cannot_be_compiled_is_an_error(tiny, schema):
    with Model.load(tiny()) as model, pytest.raises(JModelsError, match="JSON schema") as error:
        model.chat(HI, json_schema=schema)
    assert "\n" not in str(error.value)


@pytest.mark.slow
def test_the_option_takes_a_file_as_people_save_it(tiny, tmp_path):
    path = tmp_path / "schema.json"
    path.write_text(json.dumps(SCHEMA, indent=1), "utf-8-sig", newline="\r\n")
    jsonschema.validate(
        json.loads(jmodels("run", tiny(), "hi", "--json-schema", path).stdout), SCHEMA
    )
    for command in ["run", tiny(), "hi"], ["chat", tiny()]:
        assert_refused(jmodels(*command, "--json-schema", '{"type": 1}'), "JSON schema")


def chain(length, link):
    links = {str(n): link({"$ref": f"#/$defs/{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


def array_of(items):
    return {"type": "array", "minItems": 1, "items": items}


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        (chain(9000, dict), "nested too deeply"),
        (chain(9000, array_of), "nested too deeply"),
        ({"type": "string", "allOf": [{"pattern": str(n)} for n in range(250)]}, "seconds|memory"),
    ],
)
@pytest.mark.slow
def test_a_schema_that_would_crash_or_hang_its_compiler(tiny, schema, reason):
    with Model.load(tiny()) as model:
        with pytest.raises(JModelsError, match=reason):
            model.generate("a", json_schema=schema)
        assert (
            model.generate("a", json_schema=chain(50, array_of), max_tokens=5).result().text
            == "[" * 5
        )
