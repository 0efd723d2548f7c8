"""Measures how well a model uses tools, and what a grammar costs its decode.

The questions and their right tools are model-labelled. Twenty need one of six tools, and ten need
none. Decoding is greedy.
"""

import json
import statistics
from typing import Any

import click
import jsonschema

from jmodels_cli import Model, Result
from jmodels_cli.chat.messages import TOOLS_TEXT


def tool(name: str, description: str, optional: str = "", **properties: Any) -> dict[str, Any]:
    required = [key for key in properties if key != optional]
    parameters = {"type": "object", "properties": properties, "required": required}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


TEXT = {"type": "string"}
NUMBER = {"type": "number"}
TOOLS = [
    tool(
        "get_weather",
        "Get the current weather in a city.",
        "unit",
        city=TEXT,
        unit={"enum": ["celsius", "fahrenheit"]},
    ),
    tool(
        "convert_currency",
        "Convert money at today's rate.",
        amount=NUMBER,
        source=TEXT,
        target=TEXT,
    ),
    tool("get_stock_price", "Get the latest price of a stock.", ticker=TEXT),
    tool("send_email", "Send an email.", to=TEXT, subject=TEXT, body=TEXT),
    tool("set_timer", "Start a countdown timer.", minutes={"type": "integer", "minimum": 1}),
    tool("search_files", "Search the user's files for some words.", query=TEXT),
]
SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
QUESTIONS = {
    "get_weather": [
        "What's the weather like in Lisbon?",
        "Do I need an umbrella in Seoul right now?",
        "How hot is it in Phoenix, in Fahrenheit?",
        "Is it snowing in Oslo at the moment?",
    ],
    "convert_currency": [
        "How much is 250 US dollars in euros?",
        "Convert 9000 JPY to GBP.",
        "I have 75.5 Swiss francs. What is that in Canadian dollars today?",
    ],
    "get_stock_price": [
        "What is AAPL trading at?",
        "Look up the current share price of Microsoft.",
        "How is NVDA doing today?",
    ],
    "send_email": [
        "Email sam@example.com that the meeting has moved to Friday.",
        "Send a thank-you note to lee@example.org for the lovely dinner.",
        "Write to help@example.net with the subject 'Refund' and say that my order never came.",
    ],
    "set_timer": [
        "Set a timer for 12 minutes.",
        "Remind me in half an hour to take the bread out.",
        "Start a five minute countdown.",
    ],
    "search_files": [
        "Find my notes about the kitchen renovation.",
        "Which of my files mention the 2024 tax return?",
        "Search my documents for 'quarterly report'.",
        "Where did I save the lease agreement?",
    ],
    "": [
        "Hello! How are you?",
        "What is the capital of Australia?",
        "Write a two-line poem about autumn.",
        "Explain in one sentence why the sky is blue.",
        "Translate 'good morning' into Spanish.",
        "Who wrote Pride and Prejudice?",
        "What does a stock dividend mean?",
        "Give me a synonym for 'quick'.",
        "How many minutes are there in two hours?",
        "Thanks, that is all for today.",
    ],
}
LONG_QUESTION = "Email sam@example.com a long, detailed account of a week of hiking in the Alps."


def ask(model: Model, question: str, choice: Any, **options: Any) -> Result:
    messages = [{"role": "user", "content": question}]
    return model.chat(messages, tools=TOOLS, tool_choice=choice, **options).result()


def is_valid(call: Any) -> bool:
    schema = SCHEMAS.get(call["name"], False)
    return bool(jsonschema.Draft202012Validator(schema).is_valid(call["arguments"]))


def score(model: Model, choice: str, needs_tool: bool, verbose: bool) -> None:
    asked = right = called = valid = 0
    for name, questions in QUESTIONS.items():
        for question in questions if bool(name) == needs_tool else ():
            # A call comes at the start of a reply, so a plain answer need not be read to its end.
            result = ask(model, question, choice, max_tokens=200 if name else 32)
            calls = [call["function"] for call in result.tool_calls]
            has_begun_call = not calls and "<tool_call>" in result.text
            asked = asked + 1
            called = called + bool(calls)
            right += {call["name"] for call in calls} == {name} - {""} and not has_begun_call
            valid += bool(calls) and all(map(is_valid, calls))
            if verbose:
                click.echo(f"{question} -> {calls or result.text!r}", err=True)
    kind = "need a tool" if needs_tool else "need none"
    click.echo(f"| `{choice}` | {asked} {kind} | {right} | {valid} of {called} |")


def grammar_cost(model: Model, rounds: int) -> float:
    """Returns the median ratio of decode rates, with and without a grammar."""
    options: dict[str, Any] = {"max_tokens": 64, "speculate": False, "ignore_eos": True}
    # This is the prompt that the generic form makes, so attention costs the same in both.
    system = {"role": "system", "content": TOOLS_TEXT.format(tools=json.dumps(TOOLS))}
    messages = [system, {"role": "user", "content": LONG_QUESTION}]
    ratios = []
    for index in range(rounds):
        rates = {}
        for is_held in (True, False)[:: -1 if index % 2 else 1]:
            result = (
                ask(model, LONG_QUESTION, "required", **options)
                if is_held
                else model.chat(messages, **options).result()
            )
            rates[is_held] = result.decode_tokens_per_s or 0
        ratios.append(rates[True] / rates[False])
    return statistics.median(ratios)


@click.command(help=__doc__)
@click.argument("name", metavar="MODEL")
@click.option("--rounds", type=click.IntRange(1), default=7, show_default=True)
@click.option("--verbose", is_flag=True, help="Show each reply.")
def main(name: str, rounds: int, verbose: bool) -> None:
    with Model.load(name) as model:
        click.echo(
            "| `tool_choice` | Questions | Right choice | Valid arguments |\n|---|---|--:|--:|"
        )
        for choice, needs_tool in ("auto", True), ("auto", False), ("required", True):
            score(model, choice, needs_tool, verbose)
        click.echo(f"Decode under a grammar, over free decode: {grammar_cost(model, rounds):.3f}")


if __name__ == "__main__":
    main()
