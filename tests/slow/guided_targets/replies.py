"""What a model may write, in every form of call and every style of thinking."""

import json
import random
import re
from functools import cached_property

import atheris

from guided_targets import Target, assert_is_json
from jmodels_cli.chat.families import FORMS, THINKING_STYLES, family_of
from jmodels_cli.chat.forms import GENERIC
from jmodels_cli.chat.replies import Reply, Syntax
from jmodels_cli.chat.tools import Tools
from scripted import function

ALL_FORMS = [*FORMS, GENERIC, None]
STYLES = [*THINKING_STYLES, None]
TYPES = {"s": "string", "n": "integer", "o": "object", "u": ["string", "null", "array"]}
TOOLS = [function("f", **{key: {"type": kind} for key, kind in TYPES.items()}), function("g")]
STOPS = ["END", "é<s>"]
CONTROL = b"\x01"  # It stands for the control token in that stop string.
# Each form is given all of these, and reads those that are its own.
CALLS = [
    '{"name":"f","arguments":{"s":"\\u00e9","o":[1]}}',
    '{"parameters":{"n":"3"},"name":"f"}',
    "f>\n<parameter=s>\na\n</parameter>\n</function>",
    'f[ARGS]{"u":1e2}',
    "f(s='a',n=None)",
    'f{s:<|"|>a<|"|>,n:1}',
    "f{u:[<escape>b<escape>]}",
    "f><parameter=o>[1]</parameter></function>",
    'f<|message|>{"n":-1}',
    "f<arg_key>s</arg_key><arg_value>a</arg_value></tool_call>",
    'f<|message|><atem:invoke name="f"><atem:parameter name="n">1</atem:parameter></atem:invoke>',
    'f<|content_invoke_tool_json|>{"name":"f","args":{"n":1}}',
]
PIECE = re.compile(rb"<[^<>]+>|\[[A-Z_/]+\]|\w+|.", re.DOTALL)
SETTINGS = 4  # So many bytes come before the text.
STARTS_THINKING, CONTINUES, SINGLE, CUT_SHORT, HAS_STOPS, IS_JSON, STRIPS_SPACE = (
    1 << bit for bit in range(7)
)


class Replies(Target):
    """Bytes that pick the form, the style, the flags and the size of a piece, and then the text.
    The result does not depend on that size, and a finished call's arguments are JSON."""

    most_bytes = 112
    traces_comparisons = False

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._tools = [
            [form and Tools.of(form, TOOLS, None, parallel) for parallel in (True, False)]
            for form in ALL_FORMS
        ]

    def seeds(self):
        seeds = []
        for at, form in enumerate(ALL_FORMS[:-1]):
            style = STYLES.index(family_of(form.sign).thinking if form.answer_opener else None)
            opener = "" if form.is_bare else form.opener + form.lead
            texts = (f"{opener}{call}{form.closer}" for call in CALLS)
            cases = (bytes([at, style, 0, 2]) + text.encode() for text in texts)
            seeds += [case for case in cases if self._read(case, len(case))["calls"]]
        for at, style in enumerate(THINKING_STYLES):
            text = f"{style.opening}a{style.closer}{style.padding}{style.answer_opener}é END"
            seeds.append(bytes([ALL_FORMS.index(GENERIC), at, HAS_STOPS, 0]) + text.encode())
        return seeds

    def mutate(self, data, most_bytes, seed):
        """Mostly moves whole marks and words, since a mark with one byte changed is only text."""
        generator = random.Random(seed)
        step = generator.random()
        if step < 0.15 or len(data) <= SETTINGS:
            return atheris.Mutate(data, most_bytes)
        settings = bytearray(data[:SETTINGS])
        pieces = PIECE.findall(data[SETTINGS:])
        start = generator.randint(0, len(pieces))
        if step < 0.3:
            settings[generator.randrange(SETTINGS)] ^= 1 << generator.randrange(7)
        elif step < 0.4:
            del pieces[start:]
        else:
            form = ALL_FORMS[settings[0] % len(ALL_FORMS)] or GENERIC
            own = [form.opener + form.lead, form.closer, form.separator, *form.tokens]
            choices = [word.encode() for word in own], self._marks, self._marks, pieces, [b""]
            end = start + generator.choice([0, 0, 1, 1, 3])
            pieces[start:end] = [generator.choice(generator.choice(choices))]
        return (bytes(settings) + b"".join(pieces))[:most_bytes]

    @cached_property
    def _marks(self):
        words = [
            "é\x01",
            *STOPS,
            *CALLS,
            *TYPES,
            "\\ud83d",
            "\\ude00",
            "\\u",
            "1e999",
            '"name":"g"',
            '"',
        ]
        words += ["<parameter=u>", "[CALL_ID]", *(style.opening for style in THINKING_STYLES)]
        marks = {word for word in self.dictionary() if not word.replace(b"_", b"").isalpha()}
        return sorted(marks | {word.encode() for word in words})

    def run(self, data):
        if len(data) > SETTINGS:
            assert self._read(data, 1 + data[3] % 16) == self._read(data, len(data))

    def _read(self, data, size):
        flags = data[2]
        style = STYLES[data[1] % len(STYLES)]
        syntax = Syntax(
            strips_space=bool(flags & STRIPS_SPACE),
            thinking=style,
            starts_thinking=bool(style and flags & STARTS_THINKING),
            tools=self._tools[data[0] % len(ALL_FORMS)][bool(flags & SINGLE)],
            continues=bool(flags & CONTINUES),
        )
        reply = Reply(syntax, STOPS if flags & HAS_STOPS else [], ["<s>"], bool(flags & IS_JSON))
        parts = []
        for start in range(SETTINGS, len(data), size):
            first, *others = data[start : start + size].split(CONTROL)
            parts += reply.push(first)
            for piece in others:
                parts += reply.push_control("<s>") + reply.push(piece)
        parts += reply.push(b"", last=True, is_cut_short=bool(flags & CUT_SHORT))

        found = {"reasoning": "", "text": "", "stop": reply.stop_string}
        streamed = {}
        for kind, piece in parts:
            piece.encode()
            if kind == "call":
                assert piece not in streamed
                streamed[call_id := piece] = ""
            elif kind == "arguments":
                streamed[call_id] += piece
            else:
                found[kind] += piece
        found["calls"] = reply.tool_calls()
        for call in found["calls"]:
            call["function"]["name"].encode()
            assert_is_json(streamed[call["id"]])
            assert isinstance(call["function"]["arguments"], dict)
            assert json.loads(streamed[call["id"]]) == call["function"]["arguments"]
        assert len(found["calls"]) <= 1 or not flags & SINGLE
        return found
