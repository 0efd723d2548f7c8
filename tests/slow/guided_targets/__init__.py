"""The targets of tests/slow/guided.py, which is fuzzing that coverage guides.

A target's `run` takes the bytes of a case. It may return or raise a JModelsError, and anything else
is a fault. No target runs a model unless it says so, since a case should take under a millisecond.
"""

import ast
import json
import random
import zlib
from collections import defaultdict
from contextlib import suppress
from functools import cached_property

import atheris

from fuzzing.mutations import mutated_json, odd_value

LONGEST_WORD = 48


class Target:
    """Its cases are plain bytes, which libFuzzer mutates with the help of a dictionary."""

    most_bytes = 256
    # With this, libFuzzer learns the values that the parser looks for, and cases are slower.
    traces_comparisons = True

    def __init__(self, folder, sources):
        self.folder = folder
        self._sources = sources

    @cached_property
    def words(self):
        """The short strings in the parser's source, among which are all the names that it knows."""
        trees = (ast.parse(path.read_bytes()) for path in self._sources)
        constants = {
            node.value.decode(errors="ignore") if isinstance(node.value, bytes) else node.value
            for tree in trees
            for node in ast.walk(tree)
            if isinstance(node, ast.Constant) and isinstance(node.value, str | bytes)
        }
        return sorted(w for w in constants if 0 < len(w) <= LONGEST_WORD and " " not in w.strip())

    def dictionary(self):
        encoded = (word.encode(errors="surrogatepass") for word in self.words)
        return [word for word in encoded if len(word) <= LONGEST_WORD]

    def written(self, name, data):
        """It makes a new file, since an earlier case may still have the old one mapped."""
        path = self.folder / name
        path.unlink(missing_ok=True)
        path.write_bytes(data)
        return path


class JsonTarget(Target):
    """Its cases are JSON objects, since hardly any change to raw bytes would get past the syntax.
    `examples` gives sound ones, and `check` takes their members as arguments. Mutation changes what
    is within a member, and never its type."""

    most_bytes = 4096

    def seeds(self):
        return self._seeds

    def run(self, data):
        if data:  # libFuzzer always tries the empty input.
            self._is_seed = data in self._seeds
            self.checksum = zlib.crc32(data)
            self.check(**json.loads(data))

    def one_in(self, count):
        """Picks the examples and some other cases for a slow step, and the same in a replay."""
        return self._is_seed or self.checksum % count == 0

    def mutate(self, data, most_bytes, seed):
        generator = random.Random(seed)
        if not data:
            return generator.choice(self.seeds())
        while True:
            with suppress(RecursionError):
                case = json.loads(data)
                [name] = generator.choices(list(case), list(map(_weight, case.values())))
                kind = type(case[name])
                self._change(generator, case, name)
                mutated = json.dumps(case).encode()
                if type(case[name]) is kind and len(mutated) <= most_bytes and mutated != data:
                    return mutated

    def _change(self, generator, parent, key):
        """Walks down from `parent[key]`, and changes one thing."""
        value = parent[key]
        while isinstance(value, dict | list) and value and generator.random() < 0.8:
            parent = value
            keys = list(value) if isinstance(value, dict) else range(len(value))
            key = max(generator.choices(keys, k=2), key=lambda key: _weight(parent[key]))
            value = parent[key]
        step = generator.random()
        if step < 0.2:
            parent[key] = self._borrowed(generator, key)
        elif step < 0.45:
            parent[key] = mutated_json(generator, value)
        elif isinstance(value, str):
            parent[key] = self._changed_text(generator, value)
        elif isinstance(value, dict):
            self._change_object(generator, value)
        elif isinstance(value, list):
            self._change_list(generator, value, key)
        else:
            parent[key] = generator.randrange(9) if step < 0.7 else mutated_json(generator, value)

    def _change_object(self, generator, value):
        step = generator.random()
        if value and step < 0.2:
            del value[generator.choice(list(value))]
        elif value and step < 0.4:
            name = generator.choice(list(value))
            value[self._changed_text(generator, name)] = value.pop(name)
        else:
            name = generator.choice(generator.choice([self.words, self._known_names]))
            value[name] = self._borrowed(generator, name)

    def _change_list(self, generator, value, key):
        at = generator.randint(0, len(value))
        if generator.random() < 0.3:
            del value[at : at + 1]
        else:
            other = self._borrowed(generator, key)
            items = value + (other if isinstance(other, list) and other else [other])
            value.insert(at, generator.choice(items))

    def _changed_text(self, generator, text):
        if generator.random() < 0.4:
            return generator.choice(self.words)
        # libFuzzer's own mutations use the strings that the parser has compared this one with.
        data = text.encode(errors="surrogatepass")
        return atheris.Mutate(data, len(data) + LONGEST_WORD).decode(errors="ignore")

    def _borrowed(self, generator, key):
        """Returns a value for a key: mostly one that it has in some example."""
        step = generator.random()
        if key in self._known and step < 0.7:
            return generator.choice(self._known[key])
        if step < 0.3:
            return generator.choice(self._known[generator.choice(self._known_names)])
        if step < 0.6:
            return generator.choice([True, False, *range(4), generator.choice(self.words)])
        return generator.choice(self.words) if step < 0.8 else odd_value(generator)

    @cached_property
    def _seeds(self):
        return [json.dumps(example).encode() for example in self.examples()]

    @cached_property
    def _known(self):
        known = defaultdict(list)

        def note(members):
            for name, value in members.items():
                known[name].append(value)
            return members

        for seed in self.seeds():
            json.loads(seed, object_hook=note)
        return dict(known)

    @cached_property
    def _known_names(self):
        return list(self._known)


def _weight(value):
    """Objects and lists have more to change than other values."""
    return 6 if isinstance(value, dict) else 3 if isinstance(value, list) else 1


def assert_is_json(data):
    """Asserts what any client's parser needs: no NaN and no infinity."""
    json.dumps(json.loads(data), allow_nan=False)
