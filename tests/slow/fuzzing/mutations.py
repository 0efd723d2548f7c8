"""Changes to bytes and to JSON, biased towards the values that break parsers."""

import copy
import math

INTEGERS = [0, 1, 2, 3, 31, 32, 33, 255, 256, 257, 511, 512, 513, 1024, 1025, 65535, 1 << 20]
INTEGERS += [(1 << bits) + step for bits in (24, 30, 31, 32, 63, 64) for step in (-1, 0)] + [-1]
FLOATS = [0.0, -0.0, 0.5, 1.0, 1.5, -1.0, 1e-45, 5e-324, 1e-6, 3e38, 1e308, math.inf, math.nan]
TEXTS = ["", " ", "\n", "\0", "\x1b]0;x\x07", "\ud800", "é", "\U0010ffff", "\u2581", "a" * 5000]
TEXTS += ["<s>", "</s>", "<|im_end|>", "<think>", "</think>", "<0x41>", "{", "[^", "../x", "none"]


def odd_value(random):
    value = random.choice(random.choice([INTEGERS, INTEGERS, FLOATS, TEXTS, [None, True, False]]))
    wrapping = random.randrange(40)
    if wrapping == 0:
        for _ in range(random.choice([3, 90, 700])):
            value = [value]
    return {1: [], 2: {}, 3: [value] * 3, 4: {"type": value}, 5: 10**400}.get(wrapping, value)


def near(random, number):
    return random.choice([number + 1, number - 1, number * 2, number // 2, random.choice(INTEGERS)])


def mutated_json(random, value):
    """One change, anywhere in the tree."""
    if isinstance(value, dict | list) and value and random.random() < 0.93:
        value = copy.copy(value)
        keys = list(value) if isinstance(value, dict) else range(len(value))
        key, step = random.choice(keys), random.random()
        if step < 0.08:
            del value[key]
        elif step < 0.14:
            value[key] = value[random.choice(keys)]
        elif step < 0.18 and isinstance(value, dict):
            value[mutated_text(random, key)] = value.pop(key)
        else:
            value[key] = mutated_json(random, value[key])
        return value
    if type(value) is int and random.random() < 0.7:
        return near(random, value)
    if type(value) is float and random.random() < 0.7:
        return random.choice(FLOATS)
    if isinstance(value, str) and random.random() < 0.7:
        return mutated_text(random, value)
    return odd_value(random)


def mutated_text(random, text):
    start = random.randint(0, len(text))
    end = min(len(text), start + random.choice([0, 1, 4, 30]))
    return text[:start] + random.choice([*TEXTS, text[start:end] * 2, "1"]) + text[end:]


def mutated_bytes(random, data, places=None):
    """`places` are where a change is most likely to matter."""
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 2, 5])):
        at, step = random.choice(places or range(len(data) + 1)), random.randrange(8)
        if step == 0:
            del data[at : at + random.choice([1, 8, len(data)])]
        elif step == 1:
            data[at:at] = random.randbytes(random.choice([1, 4, 32]))
        elif step < 5:
            size = random.choice([2, 4, 8])
            data[at : at + size] = (random.choice(INTEGERS) % 256**size).to_bytes(size, "little")
        else:
            data[at : at + 1] = random.randbytes(1)
    return bytes(data)


def several(random):
    return range(random.choice([1, 1, 1, 2, 4]))
