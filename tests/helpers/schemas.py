"""Random schemas and values, and walks through grammars that need no model."""

import itertools
import json
import os
from decimal import Decimal
from fractions import Fraction

import jsonschema
import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from jmodels_cli.chat.grammar import Grammar
from jmodels_cli.chat.schemas.normal_form import normal_form
from jmodels_cli.generation.constraints import Compiled, Matcher, has_sentence
from jmodels_cli.generation.repeats import Repeats, Spellings

ROUNDS = int(os.environ.get("JMODELS_TEST_SCHEMA_ROUNDS", "1"))  # It lengthens the property tests.

# Real vocabularies have tokens that cross the ends of items.
LONG = ['",', '"]', '"],', '":', '"}', '"},', "],", "]]", "},", "}]", "[]", "[],", '["', '""']
LONG += ['"",', 'a"', 'a",', "ab", "10", "00", ".0", "1,", "true", "null"]
LONG += ['", "', ", ", ", 1", "1, 1]", '", "a"']
PIECES = [bytes([byte]) for byte in range(255)] + [text.encode() for text in LONG] + [b"\xffend"]
END = len(PIECES) - 1
SPELLINGS = Spellings(PIECES)


class Pieces:
    tokens, eos_token_id, bos_token_id = PIECES, END, None

    def __call__(self, text):
        return list(text)


TOKENIZER = LLTokenizer(TokenizerWrapper(Pieces()))


def compiled_from(start, quote=""):
    plain, probed = Grammar(forces_tokens=False), Grammar(forces_tokens=False, has_probes=True)
    matcher = LLMatcher(TOKENIZER, plain.text(start(plain)), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    if not plain.forbids_repeats:
        return Compiled(matcher)
    text = probed.text(start(probed))
    return Compiled(matcher, lambda: Repeats(text, SPELLINGS, quote))


def has_text(branch):
    grammar = Grammar(forces_tokens=False)
    return has_sentence(grammar.text(grammar.json(branch)))


def compiled(schema):
    normal = normal_form(schema, has_text)
    return compiled_from(lambda grammar: grammar.json(normal))


def compiled_call(tools):
    quote = getattr(tools.form, "quote", "")
    return compiled_from(lambda grammar: tools.reply(grammar, has_text, None), quote)


def accepts(grammar, text):
    matcher = Matcher(grammar)
    for byte in text.encode():
        if matcher.is_complete or not matcher.allowed(len(PIECES))[byte]:
            return False
        matcher.advance(byte)
    return matcher.may_end


def spellings(value):
    """Lists a value's JSON with its keys in each order, and its numbers without exponents."""
    if isinstance(value, dict):
        members = [
            [f"{json.dumps(key, ensure_ascii=False)}: {text}" for text in spellings(member)]
            for key, member in value.items()
        ]
        orders = itertools.islice(itertools.permutations(members), 120)
        return [f"{{{', '.join(each)}}}" for order in orders for each in itertools.product(*order)]
    if isinstance(value, list):
        return [f"[{', '.join(each)}]" for each in itertools.product(*map(spellings, value))]
    if isinstance(value, float):
        whole = [str(int(value))] * value.is_integer()
        plain = f"{Decimal(repr(value)):f}"
        return list({repr(value), plain, *whole} | ({f"{plain}0"} if "." in plain else set()))
    return [json.dumps(value, ensure_ascii=False)] + [f"{value}.0"] * (type(value) is int)


def can_write(grammar, value):
    return any(accepts(grammar, text) for text in spellings(value))


def walk(grammar, random, most=300):
    """Returns a random text of the grammar, or None if it has not ended after `most` tokens."""
    weights = np.full(len(PIECES), 0.02)
    weights[[*b"ab019.-{[,tfn\\", *range(255, END)]] = 1
    weights[[*b'"]}<', END]] = random.choice([1, 4])
    weights = weights ** random.choice([1, 2])
    matcher, text = Matcher(grammar), b""
    for _ in range(most):
        if matcher.is_complete:
            return text.decode()
        [tokens] = matcher.allowed(len(PIECES)).nonzero()
        [token] = random.choices(tokens.tolist(), weights[tokens].tolist())
        if token == END:
            return text.decode()
        matcher.advance(token)
        text += PIECES[token]
    return None


def _multiple_of(validator, step, value, schema):
    """jsonschema divides doubles, by which 0.3 is no multiple of 0.1."""
    if validator.is_type(value, "number") and Fraction(repr(value)) % Fraction(repr(step)):
        yield jsonschema.ValidationError(f"{value} is no multiple of {step}")


Validator = jsonschema.validators.extend(
    jsonschema.Draft202012Validator, {"multipleOf": _multiple_of}
)

NAMES = ["a", "b", "ab", 'é"']
NUMBERS = [0, 1, 2, 3, -1, -7, 10, 100, 0.5, -0.25, 0.1, 2.5, 1e-7, 2**53 + 1, -(2**63), 1e25]
TEXTS = ["", "a", "b", "ab", "ba", "aab", "1", "N/A", 'é"', "a\\", "\ta", "🐙"]
PATTERNS = ["^a", "b", "^[ab]+$", "^a|b$", r'^[^"]*$', "^.{2}$", r"\\", "^(a|[0-9]){1,2}$"]
TYPES = ["object", "array", "string", "number", "integer", "boolean", "null"]


def random_value(random, depth=2):
    kind = random.randrange(7 if depth else 5)
    if kind == 5:
        return [random_value(random, depth - 1) for _ in range(random.randrange(4))]
    if kind == 6:
        names = random.sample(NAMES, random.randrange(3))
        return {name: random_value(random, depth - 1) for name in names}
    return random.choice([NUMBERS, NUMBERS, TEXTS, TEXTS, [True, False, None]][kind])


def is_short(value):
    """Says whether its numbers have no more digits than any schema allows."""
    if isinstance(value, dict | list):
        return all(map(is_short, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, int | float) or abs(value) < 1e12


def random_schema(random, is_explicit=False, depth=3, kind=None, may_refer=False):
    """If it `is_explicit`, each object with properties says whether it is closed."""
    if depth < 3 and random.random() < 0.08:
        return random.choice([True, True, False, {"$ref": "#"} if may_refer else {}])
    kind = kind or random.choice(TYPES[:5] + TYPES[:2] if depth > 0 else TYPES[2:])

    def child():
        return random_schema(random, is_explicit, depth - 1, may_refer=True)

    def sibling():
        return random_schema(random, is_explicit, depth - 1, random.choice([kind, kind, None]))

    def some(make, least=1):
        return lambda: [make() for _ in range(random.randint(least, 3))]

    def one_of(choices):
        return lambda: random.choice(choices)

    def names():
        return random.sample(NAMES, random.randint(1, 2))

    bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
    numeric = dict.fromkeys(bounds, one_of(NUMBERS))
    numeric["multipleOf"] = one_of([1, 2, 3, 5, 0.5, 0.01, 1.5, 0.25, 1000])
    small, size = one_of([0, 1, 2]), one_of([1, 2, 3])
    usual = {
        "number": numeric,
        "integer": numeric,
        "string": {"minLength": small, "maxLength": size, "pattern": one_of(PATTERNS)},
        "array": {
            "items": child,
            "prefixItems": some(child),
            "minItems": small,
            "maxItems": size,
            "uniqueItems": lambda: True,
        },
        "object": {
            "properties": lambda: {name: child() for name in names()},
            "required": names,
            "additionalProperties": lambda: random.choice([False, child()]),
        },
    }.get(kind, {})
    rare = {"enum": some(lambda: random_value(random), 3), "const": lambda: random_value(random)}
    if depth > 0:
        rare |= dict.fromkeys(["allOf", "anyOf", "oneOf"], some(sibling))
        rare |= dict.fromkeys(["not", "if"], sibling)
    if kind == "array" and not is_explicit:
        rare |= dict.fromkeys(["unevaluatedItems", "contains"], child)
    if kind == "object":
        rare |= {
            "patternProperties": lambda: {random.choice(PATTERNS): child() for _ in range(2)},
            "propertyNames": lambda: random_schema(random, is_explicit, 0, "string"),
            "dependentRequired": lambda: {random.choice(NAMES): names()},
            "dependentSchemas": lambda: {random.choice(NAMES): sibling()},
            "minProperties": small,
            "maxProperties": size,
        }
        rare |= {} if is_explicit else {"unevaluatedProperties": child}
    if depth < 0:
        usual = rare = {}
    schema = {"type": random.choice([kind, kind, [kind, "null"]])} if random.random() < 0.8 else {}
    schema |= {key: make() for key, make in usual.items() if random.random() < 0.45}
    schema |= {key: make() for key, make in rare.items() if random.random() < 0.08}
    if "if" in schema:
        schema |= {"then": sibling(), "else": sibling()}
    if is_explicit and "properties" in schema:
        schema.setdefault("additionalProperties", True)
    return schema
