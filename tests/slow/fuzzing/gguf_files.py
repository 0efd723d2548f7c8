"""GGUF files that lie: in their metadata and tensor tables, or in their tokenizers."""

import numpy as np

from fuzzing.mutations import FLOATS, INTEGERS, TEXTS, mutated_bytes, mutated_text, near, several
from fuzzing.seeds import NAMES, model_path, raw_model
from jmodels_cli import Model
from jmodels_cli.architectures import BUILDERS
from jmodels_cli.architectures.layers.unused_keys import NEUTRAL_VALUES
from jmodels_cli.options import CONVERT_TYPES, POLICIES
from jmodels_cli.store.convert.from_gguf import requantize
from jmodels_cli.tokenizer import SCHEMES
from jmodels_cli.tokenizer.bpe import SPLITTERS
from raw_gguf import KINDS
from tiny import DRAFTING, TINY

MODEL_KEYS = sorted({key for shape in TINY.values() for key in shape.own_keys()})
MODEL_KEYS += [f"rope.scaling.yarn_beta_{speed}" for speed in ("fast", "slow")]
MODEL_KEYS += ["attention.recurrent_layers", "rope.local.freq_base", *list(NEUTRAL_VALUES)[:4]]
TOKENIZER_KEYS = [f"{role}_token_id" for role in ("bos", "eos", "eot", "unknown", "fim_pad")]
TOKENIZER_KEYS += ["add_bos_token", "add_space_prefix", "eos_token_ids", "suppress_tokens"]
TOKENIZER_KEYS += ["lstrip_token_ids", "single_word_token_ids", "normalizer.nfc"]
TOKENIZER_KEYS += ["tokens", "token_type", "scores", "merges"] * 4
TEMPLATE_PIECES = ["{{ '\\ud8009999999' }}", "{{ '\\udc00' }}", "{{ messages | tojson }}", "{% if"]
TEMPLATE_PIECES += ["{{ messages[0].content[1:] }}", "{{ 'a' * 10 ** 12 }}", "<think>", "{{ x.y }}"]
TEMPLATE_PIECES += ["{{ raise_exception(messages) }}", "{{ strftime_now('\\0%') }}", "{{ self }}"]


def metadata(random, folder):
    is_draft = random.random() < 0.2
    name = random.choice([*DRAFTING, "gemma3"] if is_draft else NAMES)
    model = raw_model(name)
    architecture = model.keys["general.architecture"]
    step = random.randrange(8)
    for _ in several(random) if step else ():
        if step < 5:
            own = [key for key in model.keys if key.startswith((architecture, "prism"))]
            other = ["general.alignment", "split.count", "general.architecture", "general.name"]
            fresh = [f"{architecture}.{key}" for key in MODEL_KEYS]
            mutate_key(
                random, model.keys, random.choice(random.choice([own, fresh, fresh + other * 4]))
            )
        else:
            mutate_tensor(random, model)
    header = model.header()
    if not step:  # the vocabulary in the middle is most of the bytes, and the tokenizer's target
        header = mutated_bytes(
            random, header, [*range(900), *range(len(header) - 2000, len(header))]
        )
    (folder / "model").write_bytes(header + model.data)
    path, draft = folder / "model", None
    if random.random() < 0.1:
        requantize(path, path := folder / "converted", random.choice(CONVERT_TYPES))
    if is_draft:
        path, draft = model_path(name.removesuffix("-assistant")), path
    with Model.load(path, draft=draft, threads=2, policy=random.choice(POLICIES)) as loaded:
        loaded.generate([5] * random.choice([1, 14]), max_tokens=5, temp=1, seed=1).result()


def tokenizers(random, folder):
    model = raw_model(random.choice(["llama", "qwen2"]))
    keys = model.keys
    for _ in several(random):
        step = random.randrange(10)
        if step == 0:
            keys["tokenizer.ggml.model"] = random.choice(list(SCHEMES))
            keys.setdefault("tokenizer.ggml.merges", ["t h", "th e", "\u2581 t"])
        elif step == 1:
            keys["tokenizer.ggml.pre"], keys["general.name"] = (
                random.choice(list(SPLITTERS)),
                "phi3",
            )
        elif step == 2:
            source = mutated_text(random, keys["tokenizer.chat_template"])
            keys["tokenizer.chat_template"] = source + random.choice(TEMPLATE_PIECES)
        else:
            mutate_key(random, keys, f"tokenizer.ggml.{random.choice(TOKENIZER_KEYS)}")
    words = [*(word for word in TEXTS if word != "\ud800"), "the", " 12", "<|im_start|>"]
    text = "".join(word[:40] for word in random.choices(words, k=random.randrange(8)))
    options = {"max_tokens": 6, "temp": random.choice([0, 9]), "top_p": 0.9, "seed": 1}
    options |= {"json_schema": random.choice([None, None, {"type": "object"}]), "logprobs": 2}
    with Model.load(model.write(folder / "model"), threads=1) as loaded:
        loaded.detokenize(loaded.tokenize(text * random.choice([1, 1, 300]), special=True))
        loaded.generate(text, **options).result()
        if step == 2 or random.random() < 0.1:  # it starts a process
            loaded.chat([{"role": "user", "content": text}], **options).result()


def mutate_key(random, keys, name):
    value, step = keys.pop(name, None), random.random()
    if step < 0.07:
        return
    if isinstance(value, list | np.ndarray) and len(value) and step < 0.8:
        keys[name] = _mutated_array(random, value)
    elif isinstance(value, np.integer) and step < 0.7:
        keys[name] = _numbers(np.int64, [near(random, int(value))])[0]
    else:
        dtype, count = (
            random.choice([*KINDS, *[np.uint32, np.float32] * 5]),
            random.choice([0, 2, 4, 6]),
        )
        items = FLOATS if np.dtype(dtype).kind == "f" else [*INTEGERS, *range(9)]
        numbers = _numbers(dtype, random.choices(items, k=count + 1))
        text = random.choice([*TEXTS, *BUILDERS, "yarn", "linear"])
        keys[name] = random.choice([*[numbers[0]] * 6, numbers[1:], text, [text] * count])


def _mutated_array(random, array):
    array, step = array.copy(), random.randrange(8)
    if step == 0:
        return array[: random.choice([0, 1, 5, len(array) - 1])]
    if step == 1 and not isinstance(array, list):
        array = _numbers(random.choice(list(KINDS)), array.tolist())
    for at in random.choices(range(len(array)), k=random.choice([1, 3, 3000])):
        if isinstance(array, list):
            array[at] = random.choice([random.choice(TEXTS)[:200], random.choice(array)])
        else:
            items = FLOATS if array.dtype.kind == "f" else [*range(7), *INTEGERS[:step]]
            array[at] = _numbers(array.dtype, [random.choice(items)])[0]
    return array


def _numbers(dtype, items):
    with np.errstate(all="ignore"):
        return np.array(items, np.float64).astype(dtype)


def mutate_tensor(random, model):
    name, other = random.choices(list(model.tensors), k=2)
    entry, step = model.tensors[name], random.randrange(9)
    shape = entry[0]
    if step == 0:
        del model.tensors[name]
    elif step == 1:
        model.tensors[mutated_text(random, name)] = model.tensors.pop(name)
    elif step == 2:
        model.tensors[name], model.tensors[other] = model.tensors[other], entry
    elif step == 3:
        entry[0] = random.choice([[], [*shape, 1], [1, *shape], shape[::-1], shape[:1], shape * 3])
    elif step == 4 and shape:
        at = random.randrange(len(shape))
        shape[at] = near(random, shape[at])
    elif step in (5, 6):
        entry[1] = random.choice([*range(45), 142, 143])
    elif step == 7:
        entry[2] = near(random, entry[2])
    else:
        start = entry[2] % (len(model.data) + 1)
        junk = random.choice([random.randbytes(200), b"\xff" * 4, b"\0\x7c" * 2, b"\0\x7b" * 99])
        model.data = model.data[:start] + junk + model.data[start + len(junk) :]
