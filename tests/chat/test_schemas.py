"""What the grammar of a schema allows, judged by the jsonschema package. It needs no model."""

import itertools
import json
import random
from collections import Counter

import jsonschema
import pytest

from jmodels_cli.chat.families import FORMS
from jmodels_cli.chat.json_schema import SchemaError
from jmodels_cli.chat.replies import Reply, Syntax
from jmodels_cli.chat.tools import Tools
from schemas import (
    ROUNDS,
    Validator,
    accepts,
    can_write,
    compiled,
    compiled_call,
    is_short,
    random_schema,
    random_value,
    walk,
)

STRING, INTEGER, NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}
A, B = {"properties": {"a": INTEGER}}, {"properties": {"b": INTEGER}}
BIG = 2**53 + 1
FORM_OF = {form.sign: form for form in FORMS}
GEMMA, TAGS = FORM_OF["<|tool_call>"], FORM_OF["<function="]
NOTATIONS = [GEMMA, TAGS, FORM_OF["<|start_header_id|>ipython"], FORM_OF["List of tools: "]]


def check(schema, allowed, forbidden):
    grammar = compiled(schema)
    assert [text for text in allowed + forbidden if accepts(grammar, text)] == allowed


def set_of(items, **keywords):
    return {"type": "array", "items": items, "uniqueItems": True, **keywords}


@pytest.mark.parametrize(
    ("schema", "allowed", "forbidden"),
    [
        (A, ["{}", '{"a": 1}'], ['{"b": 1}', '{"a": 1, "b": 1}']),
        ({"items": A}, ['[{"a": 1}]'], ['[{"b": 1}]']),
        ({"allOf": [A, B]}, ['{"a": 1, "b": 1}'], ['{"a": 1, "c": 1}']),
        ({"$ref": "#/$defs/a", "$defs": {"a": A}} | B, ['{"a": 1, "b": 1}'], ['{"c": 1}']),
        (A | {"anyOf": [B, {"required": ["c"]}]}, ['{"a": 1, "b": 1}', '{"c": 1}'], ['{"d": 1}']),
        (A | {"patternProperties": {"^x": STRING}}, ['{"xy": ""}'], ['{"xy": 1}', '{"y": ""}']),
        (A | {"additionalProperties": True}, ['{"a": 1, "b": []}'], ['{"b": 1, "a": ""}']),
        (A | {"additionalProperties": STRING}, ['{"b": ""}'], ['{"b": 1}', '{"a": ""}']),
        (A | {"unevaluatedProperties": STRING}, ['{"b": ""}'], ['{"b": 1}']),
        ({"type": "object"}, ['{"b": {"c": 1}}'], []),
    ],
)
def test_an_object_with_properties_is_closed_unless_it_says_otherwise(schema, allowed, forbidden):
    check(schema, allowed, forbidden)


@pytest.mark.parametrize(
    "schema",
    [{}, INTEGER, NUMBER, {"minimum": 0}, INTEGER | {"minimum": 1}, {"multipleOf": 7}],
)
def test_digits_are_bounded(schema):
    endless = ["7" + "0" * 40, "0." + "0" * 40, "7e" + "0" * 40, "7e999"]
    check(schema, [str(7 * 10**18)], endless)


@pytest.mark.parametrize(
    ("schema", "allowed", "forbidden"),
    [
        ({"enum": [BIG]}, [str(BIG)], [str(BIG - 1)]),
        ({"const": {"a": [-(10**30) - 1]}}, [f'{{"a": [{-(10**30) - 1}]}}'], ['{"a": [-1e30]}']),
        (INTEGER | {"minimum": BIG}, [str(BIG), str(2**64)], [str(BIG - 1)]),
        (INTEGER | {"maximum": 10**30}, [str(10**30)], [str(10**30 + 1)]),
        (INTEGER | {"exclusiveMinimum": 0, "exclusiveMaximum": 2}, ["1"], ["0", "2"]),
        (
            {"exclusiveMinimum": 0, "maximum": 0.5},
            ["0.5", "0.001"],
            ["0", "0.0", "-0", "0.51", "1e-999"],
        ),
        ({"exclusiveMaximum": 1}, ["0.99", "-5"], ["1", "1.0", "0.99999999999999999"]),
        ({"minimum": 1, "exclusiveMinimum": True}, ["1.5"], ["1"]),
        ({"multipleOf": 0.01, "minimum": 0}, ["3", "0.3", "19.99"], ["0.001", "-1"]),
        ({"multipleOf": 60000, "minimum": 0, "maximum": 86400000}, ["120000"], ["86460000"]),
        (INTEGER | {"multipleOf": 86400, "minimum": 0}, ["0", "172800"], ["1", "-86400"]),
    ],
)
def test_numbers_are_exact(schema, allowed, forbidden):
    check(schema, allowed, forbidden)


@pytest.mark.parametrize("others", [[], [{"type": "null"}]])
@pytest.mark.parametrize("number", [NUMBER, NUMBER | {"minimum": 0}])
def test_a_string_beside_a_number_is_any_text(number, others):
    check({"anyOf": [number, STRING, *others]}, ['"N/A"', "1.5"], [])


@pytest.mark.parametrize(
    ("schema", "allowed", "forbidden"),
    [
        (set_of(STRING), ['["a", "ab", ""]'], ['["a", "b", "a"]']),
        (set_of(NUMBER), ["[1, 10, 1.5]"], ["[1, 1]", "[1, 1.0]", "[0, -0]", "[10, 1e1]"]),
        (set_of({}), ["[1, true, [1]]"], ['[{"a": 1, "b": 2}, {"b": 2, "a": 1}]']),
        (set_of(set_of(INTEGER)), ["[[1, 2], [2, 1]]"], ["[[1, 1]]", "[[1], [1]]"]),
        (set_of({"enum": [1, 2]}, minItems=2), ["[2, 1]"], ["[1, 1]", "[1]"]),
        ({"propertyNames": {"maxLength": 2}}, ['{"ab": 1}'], ['{"abc": 1}']),
        ({"propertyNames": {"maxLength": 2, "pattern": "^a"}}, ['{"a": 1}'], ['{"abc": 1}']),
        (A | {"propertyNames": {"minLength": 2}}, ["{}"], ['{"a": 1}']),
        ({"minProperties": 2}, ['{"a": 1, "b": 1}'], ['{"a": 1, "a": 2}']),
    ],
)
def test_items_and_keys(schema, allowed, forbidden):
    check(schema, allowed, forbidden)


@pytest.mark.parametrize(
    "wrapper",
    [
        {"name": "n", "strict": True, "schema": INTEGER},
        {"name": "n", "description": "", "schema": INTEGER},
        {"type": "json_schema", "name": "n", "schema": INTEGER},
        {"type": "json_schema", "json_schema": {"name": "n", "schema": INTEGER}},
    ],
)
def test_openais_wrappers(wrapper):
    check(wrapper, ["1"], ['"a"', "{}"])


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"contains": INTEGER}, "contains"),
        ({"$dynamicRef": "#a"}, r"\$dynamicRef"),
        ({"$ref": "other.json"}, r"\$ref"),
        ({"pattern": "(?=a)"}, "pattern"),
        ({"type": "number", "not": {"multipleOf": 2}}, "not .* multipleOf"),
        ({"oneOf": [INTEGER, NUMBER]}, "oneOf"),
        ({"multipleOf": 86400, "minimum": 0, "maximum": 10**12}, "multipleOf"),
        ({"maxLength": "3"}, "maxLength"),
        (set_of({"type": "boolean"}, minItems=3), "uniqueItems"),
    ],
)
def test_an_error_names_the_keyword(schema, keyword):
    with pytest.raises(SchemaError, match=keyword):
        compiled(schema)


@pytest.mark.parametrize("name", ["date", "email", "ipv4", "ipv6", "uuid"])
def test_formats(name):
    grammar, generator = compiled(STRING | {"format": name}), random.Random(0)
    texts = list(filter(None, (walk(grammar, generator) for _ in range(20))))
    assert texts
    for text in texts:
        jsonschema.FormatChecker().check(json.loads(text), name)


def tagged(tag):
    return {"type": "object", "properties": {"k": {"const": tag}}, "required": ["k"]}


@pytest.mark.parametrize(
    ("schema", "allowed", "forbidden"),
    [
        ({"enum": list(range(6000))}, "5999", "6000"),
        ({"oneOf": [{"const": n, "title": ""} for n in range(3000)]}, "2999", "3000"),
        ({"oneOf": list(map(tagged, range(150)))}, '{"k": 149}', '{"k": 150}'),
        (
            {"properties": {f"p{n}": STRING for n in range(600)}},
            '{"p1": "", "p599": ""}',
            '{"p": 1}',
        ),
        (STRING | {"required": True, "pattern": "^(?i)a(?s:.)$"}, r'"A\n"', '"b "'),
        (
            {"additionalProperties": {"$ref": "#"}, "dependentRequired": {"a": ["b"]}},
            '{"a": {}, "b": 1}',
            '{"b": {"a": 1}}',
        ),
        ({"anyOf": [{"not": {}}, STRING]}, '""', "1"),
    ],
)
def test_long_and_odd_schemas_as_generators_write_them(schema, allowed, forbidden):
    check(schema, [allowed], [forbidden])


def test_every_count_of_members():
    names = "abcde"
    subsets = [c for size in range(6) for c in itertools.combinations(names, size)]
    values = [dict.fromkeys(subset, 1) for subset in subsets]
    choices = [[0, 3], [3, 9], [[], ["a"], ["b", "d"]], [False, True]]
    for least, most, required, is_open in itertools.product(*choices):
        schema = {"properties": dict.fromkeys(names[:4], INTEGER), "required": required}
        schema |= {"minProperties": least, "maxProperties": most, "additionalProperties": is_open}
        if most == 9:
            del schema["maxProperties"]
        grammar = compiled(schema)
        for value in values:
            assert accepts(grammar, json.dumps(value)) == Validator(schema).is_valid(value), schema


def test_every_valid_value_can_be_written():
    counts = Counter()
    for seed in range(100 * ROUNDS):
        generator = random.Random(seed)
        schema = random_schema(generator, is_explicit=True)
        values = [random_value(generator) for _ in range(20)]
        values = [
            value for value in values if is_short(value) and Validator(schema).is_valid(value)
        ]
        try:
            grammar = compiled(schema)
        except SchemaError as error:
            assert "cannot be enforced" in str(error) or not values, (schema, values)
            continue
        for value in values:
            assert can_write(grammar, value), (schema, value)
        counts.update(schemas=1, values=len(values))
    print(counts)
    assert counts["values"] > 200


def tools_of(form, parameters):
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    return Tools.of(form, [tool], "required", parallel=False)


def called(tools, generator, count):
    """Returns the arguments of random calls, as a client would get them."""
    grammar, found = compiled_call(tools), []
    for text in filter(None, (walk(grammar, generator) for _ in range(count))):
        reply = Reply(Syntax(tools=tools), [])
        reply.push(text.encode(), last=True)
        [call] = reply.tool_calls()
        found.append(call["function"]["arguments"])
    return found


@pytest.mark.parametrize("form", NOTATIONS, ids=lambda form: form.sign)
def test_random_calls_follow_their_schemas(form):
    count = 0
    for seed in range(25 * ROUNDS):
        generator = random.Random(seed)
        schema = {"properties": {"a": random_schema(generator, depth=2)}, "required": ["a"]}
        try:
            calls = called(tools_of(form, schema), generator, 2)
        except SchemaError:
            continue
        for arguments in calls:
            Validator(schema).validate(arguments)
        count += len(calls)
    print(count)
    assert count > 20


@pytest.mark.parametrize("form", NOTATIONS, ids=lambda form: form.sign)
@pytest.mark.parametrize(
    "member",
    [
        {"enum": [BIG, "1", ""]},
        {"allOf": [STRING | {"pattern": "^[0-9]+$"}, {"pattern": "^.{1,3}$"}]},
        set_of({"enum": ["a", "ab", 1]}, minItems=3),
        {"type": "object", "propertyNames": {"maxLength": 1}, "additionalProperties": False},
    ],
)
def test_calls_in_a_wrapper_are_read_back_as_their_schemas_allow(form, member):
    schema = {"properties": {"a": member}, "required": ["a"]}
    calls = called(tools_of(form, {"name": "f", "schema": schema}), random.Random(0), 12)
    assert len(calls) == 12
    for arguments in calls:
        jsonschema.validate(arguments, schema)
