"""The public faces of a loaded model and of a generation."""

import datetime
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.chat.messages import Message, text_part, user_message
from jmodels_cli.chat.templates import Chat, Prompt, check_date, read_template
from jmodels_cli.chat.tools import Tool, ToolChoice
from jmodels_cli.errors import JModelsError, check_flag, check_integer
from jmodels_cli.files import pictures as picture_files
from jmodels_cli.files.overrides import Given, Overrides
from jmodels_cli.files.pictures import Picture, check_count
from jmodels_cli.generation.load_options import LoadOptions
from jmodels_cli.generation.loaded_model import LoadedModel
from jmodels_cli.generation.loop import Generation, run_together
from jmodels_cli.generation.result import Result
from jmodels_cli.options import (
    DEFAULT_BATCH_SIZE,
    DEFAULT_PARALLEL,
    MOST_PARALLEL,
    Options,
    checked_options,
    constraint_of,
    refuse_unknown,
)
from jmodels_cli.store.resolving import ModelName

if TYPE_CHECKING:
    from typing_extensions import Unpack

Images = Iterable[picture_files.Given] | None


class Stream(Iterator[str]):
    """The answer as it is generated. Nothing is computed until it is asked for, by `for` or by
    `async for`."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._reader: ThreadPoolExecutor | None = None

    def __next__(self) -> str:
        while (part := next(self._generation))[0] != "text":
            pass
        return part[1]

    def __aiter__(self) -> "Stream":
        return self

    async def __anext__(self) -> str:
        """Each stream has one thread to itself, as the scheduler expects of a request."""
        import asyncio

        self._reader = self._reader or ThreadPoolExecutor(1)
        try:
            piece = await asyncio.wrap_future(self._reader.submit(next, self, None))
        except asyncio.CancelledError:
            self.abort()
            raise
        if piece is None:
            self._reader.shutdown(wait=False)
            self._reader = None
            raise StopAsyncIteration
        return piece

    def with_reasoning(self) -> Iterator[tuple[Literal["reasoning", "text"], str]]:
        """Returns the rest of the stream as pairs of "reasoning" or "text", and a piece of it."""
        return (
            ("text" if kind == "text" else "reasoning", piece)
            for kind, piece in self._generation
            if kind in ("reasoning", "text")
        )

    def close(self) -> None:
        """Stops generating now, from any thread. `result` then covers what there was so far."""
        self._generation.close()

    def abort(self) -> None:
        """Makes the stream end soon for the thread that reads it, and does not wait for that."""
        self._generation.abort()

    def result(self) -> Result:
        """Generates whatever is left, and describes the whole."""
        return self._generation.result()

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Model:
    """A model in memory, from `Model.load`. Threads may share one."""

    def __init__(self, loaded: LoadedModel | None = None, **unknown: NoReturn) -> None:
        if not isinstance(loaded, LoadedModel):
            raise JModelsError('a model comes from Model.load, as in Model.load("model.gguf")')
        self._if_open: LoadedModel | None = loaded

    @classmethod
    def load(
        cls,
        model: ModelName,
        *,
        threads: int | None = None,
        decode_threads: int | None = None,
        batch_size: int = DEFAULT_BATCH_SIZE,
        ctx_size: int | None = None,
        policy: str = "packed",
        isa: str | None = None,
        disable_neon: bool = False,
        disable_avx2: bool = False,
        kv_memory: int | None = None,
        date: datetime.date | str | None = None,
        draft: ModelName | None = None,
        lora: ModelName | None = None,
        lora_scale: float | None = None,
        kv_type: str = "f16",
        chat_template: ModelName | None = None,
        override_key: Given = None,
        mmproj: ModelName | None = None,
        image_tokens: int | None = None,
        **unknown: NoReturn,
    ) -> "Model":
        """Loads a GGUF file, a safetensors folder, or `owner/repo[:QUANT]` from Hugging Face.
        `draft` names a small model that guesses its tokens, which changes only the speed.
        `lora` names a GGUF adapter or a PEFT folder, and `chat_template` a Jinja file.
        `override_key` maps keys of the file to new values, or to None to remove them.
        `mmproj` names the projector for pictures, which is otherwise found when one comes."""
        refuse_unknown(unknown, cls.load.__kwdefaults__ or ())
        options = LoadOptions(
            policy=policy,
            kv_type=kv_type,
            ctx_size=ctx_size,
            lora=lora,
            lora_scale=lora_scale,
            template=None if chat_template is None else read_template(chat_template),
            date=check_date(date),
            override_key=Overrides.parse(override_key),
            mmproj=mmproj,
            image_tokens=image_tokens,
            isa=isa,
            disable_neon=disable_neon,
            disable_avx2=disable_avx2,
            threads=threads,
            decode_threads=decode_threads,
            batch_size=batch_size,
            kv_memory=kv_memory,
            draft=draft,
        )
        return cls(LoadedModel.load(model, options))

    def close(self) -> None:
        """Stops the threads and frees the weights."""
        loaded = self._if_open
        self._if_open = None
        if loaded:
            loaded.close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def has_chat_template(self) -> bool:
        return self._loaded.chat_format.available

    @property
    def ctx_size(self) -> int:
        """The most tokens that a prompt and its reply may have together."""
        return self._loaded.context.size

    def count_tokens(
        self,
        messages: str | Sequence[Message],
        *,
        tools: Sequence[Tool] | None = None,
        think: bool | None = None,
        images: Images = None,
    ) -> int:
        """Returns the length of the prompt that `chat` would make, even one that does not fit."""
        chat = _chat(_with_images(messages, images), tools, None, think, None, {})
        return len(self._generating.chat_format.encode(chat, must_fit=False).tokens)

    def tokenize(self, text: str, *, special: bool = False) -> list[int]:
        """Returns ids, with BOS if the model wants it. `special` parses control tokens."""
        return self._loaded.tokenizer.encode(text, special)

    def detokenize(self, ids: Iterable[int]) -> str:
        """Returns the text of some ids. Control tokens print nothing."""
        return self._loaded.tokenizer.decode(ids)

    def logits(
        self, ids: Iterable[int], *, rows: Iterable[int] | None = None
    ) -> NDArray[np.float32]:
        """Returns each token's scores for the next. `rows` picks some, indexed as in a list."""
        tokens = self._generating.tokenizer.checked(ids, self._loaded.context.size)
        self._loaded.context.room_after(tokens, needs_reply=False)
        count = len(tokens)
        if rows is not None and not isinstance(rows, Iterable):
            raise JModelsError(f"rows must be a list of integers, not {rows!r}")
        picked = [
            check_integer("a row", row, -count, count - 1) % count
            for row in (range(count) if rows is None else rows)
        ]
        wanted = sorted(set(picked))
        result = np.empty((len(wanted), self._loaded.weights.network.vocabulary_size), np.float32)
        for index, logits in enumerate(self._loaded.generator.logits(tokens, wanted)):
            result[index] = logits
        return result if picked == wanted else result[np.searchsorted(wanted, picked)]

    def generate(
        self,
        prompt: str | Iterable[int],
        *,
        parse_special: bool = False,
        images: Images = None,
        **options: "Unpack[Options]",
    ) -> Stream:
        """Continues a text, or token ids, with no chat template. `parse_special` turns the
        spellings of control tokens into those tokens, so it is not for a stranger's text.
        Any `images` come before the text."""
        is_special = check_flag("parse_special", parse_special)
        start = self._generating.plain_prompt(prompt, is_special, _pictures(images))
        return Stream(Generation(self._loaded, start, options))

    def chat(
        self,
        messages: str | Sequence[Message],
        *,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice = None,
        think: bool | None = None,
        date: datetime.date | str | None = None,
        images: Images = None,
        **options: "Unpack[Options]",
    ) -> Stream:
        """Starts the assistant's reply. The messages, the tools and the choice among them are
        in OpenAI's form. A plain string is one message from the user. The `images` are paths,
        bytes or Pillow images, and go at the start of the user's last message."""
        chat = _chat(_with_images(messages, images), tools, tool_choice, think, date, options)
        return Stream(Generation(self._generating, self._loaded.chat_format.encode(chat), options))

    def batch(
        self,
        prompts: Iterable[str | Sequence[Message]],
        *,
        raw: bool = False,
        parse_special: bool = False,
        parallel: int = DEFAULT_PARALLEL,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice = None,
        think: bool | None = None,
        **options: "Unpack[Options]",
    ) -> list[Result]:
        """Returns what `chat` would for each prompt, in their order, or with `raw` what `generate`
        would. Up to `parallel` of them share each pass. All are checked before any is computed."""
        loaded = self._generating
        width = check_integer("parallel", parallel, 1, MOST_PARALLEL)
        if check_flag("raw", raw) and (tools, tool_choice, think) != (None, None, None):
            raise JModelsError("tools and think need the chat template, which raw turns off")
        if check_flag("parse_special", parse_special) and not raw:
            raise JModelsError("parse_special needs raw, since messages are always text")
        options = checked_options(options)

        def encoded(prompt: Any, name: str) -> Prompt:
            try:
                if raw:
                    start = loaded.plain_prompt(prompt, parse_special)
                else:
                    chat = _chat(prompt, tools, tool_choice, think, None, options)
                    start = loaded.chat_format.encode(chat)
                loaded.context.room_after(start.tokens)
                return start
            except JModelsError as error:
                raise JModelsError(f"{name}: {error}") from None

        starts = [encoded(*item) for item in _named("prompts", prompts)]
        return run_together((Generation(loaded, start, options) for start in starts), width)

    def embed(
        self,
        texts: str | Iterable[str | Iterable[int]],
        *,
        truncate: bool = False,
        prompt_name: str | None = None,
    ) -> NDArray[np.float32]:
        """Returns a row for each text, or one vector for a plain string. It is pooled and
        normalized as the model says. `truncate` cuts a text that is too long. `prompt_name` picks
        one of the prefixes that the model declares, in place of its default."""
        if isinstance(texts, str):
            return np.asarray(self.embed([texts], truncate=truncate, prompt_name=prompt_name)[0])
        loaded = self._loaded.require("embed")
        cuts = check_flag("truncate", truncate)
        prefix = loaded.text_format.prefix(prompt_name)
        framed = [loaded.text_format.single(*item, cuts, prefix) for item in _named("texts", texts)]
        row = np.dtype((np.float32, (loaded.embedder.width,)))
        return np.fromiter(loaded.embedder.vectors(framed), row, len(framed))

    def rerank(
        self, query: str, documents: Iterable[str], *, truncate: bool = False
    ) -> NDArray[np.float32]:
        """Returns a logit for each document, in their order. A higher one is a better answer."""
        loaded = self._loaded.require("rerank")
        cuts = check_flag("truncate", truncate)
        pairs = [loaded.text_format.pair(query, *d, cuts) for d in _named("documents", documents)]
        return np.fromiter(loaded.embedder.scores(pairs), np.float32, len(pairs))

    @property
    def _generating(self) -> LoadedModel:
        """The loaded model, which must be one that generates text."""
        return self._loaded.require("generate")

    @property
    def _loaded(self) -> LoadedModel:
        if self._if_open is None:
            raise JModelsError("the model is closed")
        return self._if_open


def _chat(
    messages: str | Sequence[Message],
    tools: Sequence[Tool] | None,
    tool_choice: ToolChoice,
    think: bool | None,
    date: object,
    options: Options,
) -> Chat:
    return Chat(
        [{"role": "user", "content": messages}] if isinstance(messages, str) else messages,
        tools,
        tool_choice,
        think=None if think is None else check_flag("think", think),
        constrains_answer=constraint_of(options) is not None,
        date=check_date(date),
    )


def _pictures(images: Images) -> list[Picture]:
    if images is None:
        return []
    given = list(_named("images", images))
    check_count(len(given))
    return [Picture.of(*item) for item in given]


def _with_images(messages: str | Sequence[Message], images: Images) -> str | Sequence[Message]:
    if not (pictures := _pictures(images)):
        return messages
    if isinstance(messages, str):
        return [user_message(messages, pictures)]
    given = list(messages) if isinstance(messages, list | tuple) else []
    for index, message in reversed(list(enumerate(given))):
        if isinstance(message, Mapping) and message.get("role") == "user":
            content: Any = message.get("content")
            parts = content if isinstance(content, list) else [text_part(content)]
            given[index] = {**message, "content": [*pictures, *parts]}
            return given
    raise JModelsError("images need a message from the user")


def _named(name: str, items: object) -> Iterator[tuple[object, str]]:
    if not isinstance(items, Iterable) or isinstance(items, str | bytes):
        raise JModelsError(f"{name} must be a list, not {type(items).__name__}")
    return ((item, f"{name}[{index}]") for index, item in enumerate(items))
