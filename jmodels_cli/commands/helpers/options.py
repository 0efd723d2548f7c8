"""The options that several commands share."""

import math
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import click

from jmodels_cli.commands.helpers.completion import complete_model
from jmodels_cli.commands.helpers.terminal import TEXT, be_quiet, note, read_text
from jmodels_cli.files.overrides import Overrides
from jmodels_cli.options import FLAGS, ISAS, KV_TYPES, NUMBERS, POLICIES, Options

if TYPE_CHECKING:
    from jmodels_cli.generation.load_options import LoadOptions
    from jmodels_cli.generation.loaded_model import LoadedModel

Command = TypeVar("Command", bound=Callable[..., Any])

NEED_TEMP = "top_k", "top_p", "min_p", "seed"
# Other runners take these values for no limit, or for the default.
_HABITS: dict[str, dict[str, int | None]] = {
    "max_tokens": dict.fromkeys(["-1", "-2"], sys.maxsize),
    "ctx_size": {"0": None},
    "threads": {"-1": None, "0": None},
    "seed": {"-1": None},
    "top_k": {"-1": 0},
}

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _checked_date(context: click.Context, option: click.Parameter, date: str | None) -> str | None:
    if date is None or context.resilient_parsing:
        return None
    from jmodels_cli.chat.templates import check_date

    return check_date(date)


def _only_one(context: click.Context, option: click.Parameter, given: list[str]) -> str | None:
    """Other runners add several adapters up, so the last must not win in silence."""
    if len(given) > 1:
        raise click.BadParameter("jmodels applies one adapter at a time")
    return given[0] if given else None


override_option = click.option(
    "--override-key",
    metavar="KEY=VALUE",
    multiple=True,
    callback=lambda context, option, given: Overrides.parse(given),
    help="Set a key of the model's file, or with no VALUE remove it. May be repeated.",
)


class CommaList(click.ParamType):  # type: ignore[type-arg]  # generic only in recent versions
    def __init__(self, item_type: "click.ParamType[Any]") -> None:
        self._item_type = item_type
        self.name = "list"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> list[Any]:
        items = value if isinstance(value, list) else str(value).split(",")
        return [self._item_type.convert(item, param, ctx) for item in items]


class _Integer(click.IntRange):
    def __init__(self, least: int, most: int | None, habits: dict[str, int | None]) -> None:
        super().__init__(least, most)
        self._habits = habits

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return self._habits[value] if value in self._habits else super().convert(value, param, ctx)


def number_type(name: str) -> "click.ParamType[Any]":
    kind, _, least, most, _ = NUMBERS[name]
    if kind is float:
        return click.FloatRange(least, most)
    return _Integer(int(least), None if most == math.inf else int(most), _HABITS.get(name, {}))


def model_argument(*names: str, **settings: Any) -> Callable[[Command], Command]:
    return click.argument(*names or ["model"], shell_complete=complete_model, **settings)


def number_option(
    name: str, *others: str, lists: bool = False, **changes: Any
) -> Callable[[Command], Command]:
    """Makes the option that options.py declares. With `lists`, it takes values as in 1,2."""
    kind, default, _, _, text = NUMBERS[name]
    one = number_type(name)
    letter = "N" if kind is int else "X"
    settings: dict[str, Any] = {
        "type": CommaList(one) if lists else one,
        "metavar": f"{letter},..." if lists else letter,
        "default": default,
        "show_default": True,
        "help": text,
    }
    return click.option(name, flag_of(name), *others, **settings | changes)


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def policy_option(kind: "click.ParamType[Any]") -> Callable[[Command], Command]:
    text = f"How weights are held: {', '.join(POLICIES)}."
    return click.option(
        "--policy", type=kind, metavar="NAME", default="packed", show_default=True, help=text
    )


def compute_options(
    lists: bool = False, default_context: str = "the model's limit"
) -> Callable[[Command], Command]:
    """Adds the options that `Model.load` takes, under the same names."""

    def several(kind: "click.ParamType[Any]") -> "click.ParamType[Any]":
        return CommaList(kind) if lists else kind

    context_help = f"{NUMBERS['ctx_size'].help} Default: {default_context}."
    options = [
        number_option("threads", "-t", lists=lists),
        number_option("decode_threads"),
        number_option("batch_size", "-b", lists=lists),
        number_option("ctx_size", "-c", help=context_help),
        policy_option(several(click.Choice(POLICIES))),
        click.option(
            "--kv-type",
            type=several(click.Choice(KV_TYPES)),
            metavar="NAME",
            default="f16",
            show_default=True,
            help="How keys and values are held: f16, or q8 in about half the memory.",
        ),
        click.option(
            "--lora",
            metavar="PATH",
            multiple=True,
            callback=_only_one,
            help="Apply this LoRA adapter: a GGUF file, or a folder that PEFT saved.",
        ),
        number_option("lora_scale"),
        override_option,
        click.option(
            "--isa",
            type=several(click.Choice(ISAS)),
            metavar="NAME",
            help=f"The instruction set of the kernels: {', '.join(ISAS)}.",
        ),
        click.option("--disable-neon", is_flag=True, help="Use scalar kernels on AArch64."),
        click.option("--disable-avx2", is_flag=True, help="Use scalar kernels on x86."),
    ]
    return together(options)


def together(options: list[Callable[[Command], Command]]) -> Callable[[Command], Command]:
    """Makes one decorator, which lists the options in their order."""
    return lambda command: reduce(lambda done, option: option(done), reversed(options), command)


def load_options(given: dict[str, Any]) -> "LoadOptions":
    """Takes a command's options. The import waits until here, so that `--help` stays quick."""
    from jmodels_cli.generation.load_options import LoadOptions

    return LoadOptions(**given)


def _read_template(context: click.Context, option: click.Parameter, path: str | None) -> str | None:
    if path is None or context.resilient_parsing:
        return None
    from jmodels_cli.chat.templates import read_template

    return read_template(path)


template_options = together(
    [
        click.option(
            "--chat-template",
            "template",
            metavar="FILE",
            type=click.Path(),
            callback=_read_template,
            help="Use this Jinja template, or the one in this tokenizer_config.json.",
        ),
        click.option(
            "--date",
            metavar="YYYY-MM-DD",
            callback=_checked_date,
            help="The date that the chat template sees. Default: today.",
        ),
    ]
)

mmproj_option = click.option(
    "--mmproj",
    metavar="FILE",
    type=click.Path(),
    help="The projector for pictures. Default: the model's own, or one beside its file.",
)
picture_options = together([mmproj_option, number_option("image_tokens")])

speculation_options = together(
    [
        click.option(
            "--speculate/--no-speculate",
            default=FLAGS["speculate"],
            help="Check guesses at the next tokens in one pass. It never changes the answer.",
        ),
        click.option(
            "--draft",
            metavar="MODEL",
            help="Guess with this small model of the same family, or with this draft file.",
        ),
    ]
)

prompt_cache_option = click.option(
    "--prompt-cache/--no-prompt-cache",
    default=FLAGS["prompt_cache"],
    help="Reuse the work on earlier prompts. It never changes the answer.",
)

_OPTIONS = [
    number_option("max_tokens", "-n"),
    click.option("--system", type=TEXT, help="Start the conversation with this system message."),
    click.option(
        "--stop", type=TEXT, multiple=True, help="Stop before this text. May be repeated."
    ),
    click.option("--ignore-eos", is_flag=True, help="Go on past the end of the turn."),
    number_option("temp", "--temperature"),
    *map(number_option, ("top_k", "top_p", "min_p", "repeat_penalty")),
    *map(number_option, ("presence_penalty", "frequency_penalty", "seed")),
    click.option(
        "--recommended",
        is_flag=True,
        help="Take the sampling options that are not given from the model's file, if it has any.",
    ),
    click.option("-q", "--quiet", is_flag=True, help="Print no progress, notices or speeds."),
    click.option(
        "--json-schema", metavar="JSON|PATH", help="Answer in JSON that follows this schema."
    ),
    click.option(
        "--think/--no-think", default=None, help="Switch thinking on or off. Default: the model's."
    ),
    speculation_options,
    prompt_cache_option,
    picture_options,
]


def generation_options(command: Command) -> Command:
    return together(_OPTIONS)(command)


def load(name: str, quiet: bool, options: dict[str, Any]) -> tuple["LoadedModel", Options]:
    """Returns the model, and those of the options that are for generating."""
    from jmodels_cli.engine.memory import MemoryAccount
    from jmodels_cli.store.cache_folder import packed_files

    if quiet:
        be_quiet()
    schema = options["json_schema"]
    if schema is not None:
        is_inline = schema.lstrip().startswith("{")
        options["json_schema"] = TEXT(schema) if is_inline else read_text(schema)
    memory = MemoryAccount()
    with suppress(OSError):  # A hub name has no size yet.
        if not packed_files(Path(name)):
            memory.prefault(Path(name).stat().st_size)

    from jmodels_cli.generation.loaded_model import LoadedModel

    generation = {key: options.pop(key) for key in Options.__optional_keys__ & options.keys()}
    is_recommended = options.pop("recommended")
    options["speculate"] = generation["speculate"]
    loaded = LoadedModel.load(name, load_options(options), "generate", memory=memory)
    source = click.get_current_context().get_parameter_source
    for key, value in loaded.recommended.items():
        if is_recommended and source(key) == click.core.ParameterSource.DEFAULT:
            generation[key] = value
    typed = [key for key in NEED_TEMP if source(key) == click.core.ParameterSource.COMMANDLINE]
    if typed and not generation["temp"]:
        names = " and ".join(map(flag_of, typed))
        note(f"without --temp the likeliest token wins, so {names} will do nothing")
    return loaded, cast(Options, generation)
