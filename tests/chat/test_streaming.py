import itertools
import random

from jmodels_cli.chat.replies import Reply, Syntax


def streamed(data, cuts, stops):
    reply = Reply(Syntax(), stops)
    bounds = [0, *sorted(cuts), len(data)]
    pushed = [reply.push(data[a:b]) for a, b in itertools.pairwise(bounds)]
    return ["".join(text for _, text in parts) for parts in [*pushed, reply.push(b"", last=True)]]


def test_any_split_gives_the_same_text():
    generator = random.Random(0)
    for _ in range(1000):
        text = "".join(generator.choices("abé\U0001f600", k=12))
        stops = ["".join(generator.choices("abé", k=generator.randint(2, 4))) for _ in range(2)]
        expected = text
        for end in reversed(range(len(text) + 1)):
            if sizes := [len(stop) for stop in stops if text[:end].endswith(stop)]:
                expected = text[: end - max(sizes)]
        data = text.encode()
        assert "".join(streamed(data, generator.sample(range(len(data)), 6), stops)) == expected


def test_only_what_may_become_a_stop_is_held_back():
    assert streamed(b"a ST b S", [4, 6], ["STOP"]) == ["a ", "ST b", " ", "S"]


def test_a_cut_off_character_is_marked():
    assert "".join(streamed("aé".encode()[:-1], [], [])) == "a\ufffd"
