"""The packages that people use, on their default settings, against a real server.

The model's template has no tools. Its replies are a script, except where a grammar overrules that.
"""

import asyncio
import importlib
import json
import re
import shutil
import subprocess
from typing import Literal

import pexpect
import pydantic
import pytest

from random_model import CHAT_TEMPLATE
from scripted import USER_DEFINED, model_with
from serving import serving
from support import PROJECT, eventually, require

TEMPLATE = CHAT_TEMPLATE + (
    "{% if 'raining in Oslo' in messages[-1].content %}<|answer|>"
    "{% elif 'get_weather' in messages[0].content %}<|call|>{% else %}<|greet|>{% endif %}"
)
CALL = [
    "<tool_call>",
    '[{"name": "get_weather", "arguments": {"city": "Os',
    'lo"}}]',
    "</tool_call>",
]
SCRIPTS = {"<|greet|>": ["Hello", " there."], "<|call|>": CALL, "<|answer|>": ["Take", " a coat."]}
HELLO, ANSWER = "Hello there.", "Take a coat."
HI = [{"role": "user", "content": "Hi"}]


def get_weather(city: Literal["Oslo"]) -> str:
    """Get the current weather in a city."""
    return f"It is raining in {city}."


class City(pydantic.BaseModel):
    name: Literal["Oslo"]
    rainy_days: set[Literal[1]] = pydantic.Field(max_length=1)


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    marks = dict.fromkeys([CALL[0], CALL[-1]], USER_DEFINED)
    path = model_with(tmp_path_factory.mktemp("clients") / "m", TEMPLATE, marks, SCRIPTS)
    with serving(path) as server, pytest.MonkeyPatch.context() as patch:
        address = f"http://127.0.0.1:{server.port}"
        for name, value in {
            **dict.fromkeys(["OPENAI_BASE_URL", "OPENAI_API_BASE"], f"{address}/v1"),
            **dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY"], "none"),
            **dict.fromkeys(["LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"], "false"),
            **dict.fromkeys(["NO_PROXY", "no_proxy"], "127.0.0.1"),
            "ANTHROPIC_BASE_URL": address,
            "OPENAI_AGENTS_DISABLE_TRACING": "1",
        }.items():
            patch.setenv(name, value)
        yield address


@pytest.fixture
def package(address):
    """Imports a client, which by then knows no address but the server's."""

    def imported(name):
        require(importlib.util.find_spec(name), f"needs {name}, from the test-slow extra")
        return importlib.import_module(name)

    return imported


def test_openai(package):
    openai = package("openai")
    chat = openai.OpenAI().chat.completions
    assert chat.create(model="m", messages=HI).choices[0].message.content == HELLO
    pieces = [
        chunk.choices[0].delta.content for chunk in chat.create(model="m", messages=HI, stream=True)
    ]
    assert list(filter(None, pieces)) == ["Hello", " there."]
    assert (
        chat.parse(model="m", messages=HI, response_format=City).choices[0].message.parsed.name
        == "Oslo"
    )

    arguments = pydantic.create_model("get_weather", city=(Literal["Oslo"], ...))
    tools = [openai.pydantic_function_tool(arguments)]
    with chat.stream(model="m", messages=HI, tools=tools) as stream:
        message = stream.get_final_completion().choices[0].message
    results = [
        {
            "role": "tool",
            "tool_call_id": call.id,
            "content": get_weather(**json.loads(call.function.arguments)),
        }
        for call in message.tool_calls
    ]
    assert (
        chat.create(model="m", messages=[*HI, message, *results], tools=tools)
        .choices[0]
        .message.content
        == ANSWER
    )


def test_anthropic(package):
    anthropic = package("anthropic")
    client, request = anthropic.Anthropic(), {"model": "m", "max_tokens": 200, "messages": HI}
    assert client.messages.create(**request).content[0].text == HELLO
    with client.messages.stream(**request) as stream:
        assert list(stream.text_stream) == ["Hello", " there."]
    assert (
        client.messages.parse(
            **request, output_format=pydantic.RootModel[Literal[1]]
        ).parsed_output.root
        == 1
    )
    for stream in False, True:
        runner = client.beta.messages.tool_runner(
            **request, tools=[anthropic.beta_tool(get_weather)], stream=stream
        )
        assert runner.until_done().content[0].text == ANSWER


@pytest.mark.parametrize("settings", [{}, {"use_responses_api": True}])
def test_langchain(package, settings):
    llm = package("langchain_openai").ChatOpenAI(model="m", **settings)
    assert llm.invoke("Hi").text == "".join(chunk.text for chunk in llm.stream("Hi")) == HELLO
    for method in "json_schema", "function_calling":
        assert llm.with_structured_output(City, method=method).invoke("Hi").name == "Oslo"
    tool = package("langchain_core.tools").tool(get_weather)
    first, *others = (bound := llm.bind_tools([tool])).stream("Hi")
    message = sum(others, first)
    assert bound.invoke([*HI, message, *map(tool.invoke, message.tool_calls)]).text == ANSWER


def test_langchains_embeddings(package, tiny, monkeypatch):
    # tiktoken would download OpenAI's vocabulary. This one's ids are within the model's range too.
    tiktoken = package("tiktoken")
    ranks = {bytes([byte]): byte for byte in range(256)}
    foreign = tiktoken.Encoding("bytes", pat_str=".", mergeable_ranks=ranks, special_tokens={})
    for name in "encoding_for_model", "get_encoding":
        monkeypatch.setattr(tiktoken, name, lambda _: foreign)
    embeddings = package("langchain_openai").OpenAIEmbeddings
    with serving(tiny("bert")) as server:
        url = f"http://127.0.0.1:{server.port}/v1"
        with pytest.raises(package("openai").BadRequestError, match="check_embedding_ctx_length"):
            embeddings(base_url=url).embed_query("the rain")
        vector = embeddings(base_url=url, check_embedding_ctx_length=False).embed_query("the rain")
        [expected] = server.ask("/v1/embeddings", {"input": "the rain"})[1]["data"]
    assert vector == expected["embedding"]


@pytest.mark.parametrize("model", ["openai-chat:m", "openai-responses:m", "anthropic:m"])
def test_pydantic_ai(package, model):
    agent = package("pydantic_ai").Agent

    async def run():
        assert (await agent(model).run("Hi")).output == HELLO
        assert (await agent(model, output_type=City).run("Hi")).output.name == "Oslo"
        assert (await agent(model, tools=[get_weather]).run("Hi")).output == ANSWER
        async with agent(model, tools=[get_weather]).run_stream("Hi") as stream:
            assert await stream.get_output() == ANSWER

    asyncio.run(run())


def test_the_agents_sdk(package):
    agents = package("agents")
    agents.set_tracing_disabled(True)
    weather = agents.Agent(name="a", tools=[agents.function_tool(get_weather)])

    async def run():
        assert (await agents.Runner.run(agents.Agent(name="a"), "Hi")).final_output == HELLO
        typed = await agents.Runner.run(agents.Agent(name="a", output_type=City), "Hi")
        assert typed.final_output.name == "Oslo"
        assert (await agents.Runner.run(weather, "Hi")).final_output == ANSWER
        streamed = agents.Runner.run_streamed(weather, "Hi")
        events = [e.data async for e in streamed.stream_events() if e.type == "raw_response_event"]
        pieces = [event.delta for event in events if event.type == "response.output_text.delta"]
        assert "".join(pieces) == streamed.final_output == ANSWER

    asyncio.run(run())


@pytest.mark.parametrize(
    ("module", "printed"),
    [
        ("openai", "name="),
        ("anthropic", ANSWER),
        ("ollama", "get_weather"),
        ("langchain_openai", "name="),
        ("pydantic_ai", ANSWER),
        ("agents", ANSWER),
    ],
)
def test_the_snippets_in_the_docs(package, address, capsys, module, printed):
    package(module)
    page = (
        (PROJECT / "docs" / "clients.md")
        .read_text("utf-8")
        .replace("http://127.0.0.1:8080", address)
    )
    shared, *snippets = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    [snippet] = [text for text in snippets if text.startswith(f"from {module} ")]
    # With one city, the script has no choice to make under a grammar.
    exec((shared + snippet).replace(', "Lima"', ""), {"__name__": __name__})
    assert printed in capsys.readouterr().out


def test_langchain_ollama(package, address, tiny):
    module = package("langchain_ollama")
    chat = module.ChatOllama(model="m", base_url=address, validate_model_on_init=True)
    assert chat.invoke("Hi").content == "".join(c.content for c in chat.stream("Hi")) == HELLO
    agent = chat.bind_tools([get_weather])
    called = agent.invoke(HI)
    [call] = called.tool_calls
    result = {"role": "tool", "content": get_weather(**call["args"]), "tool_call_id": call["id"]}
    assert agent.invoke([*HI, called, result]).content == ANSWER
    assert chat.with_structured_output(City).invoke("Hi").name == "Oslo"
    assert module.OllamaLLM(model="m", base_url=address).invoke("Hi") == HELLO
    with serving(tiny("bert")) as server:
        embeddings = module.OllamaEmbeddings(model="m", base_url=f"http://127.0.0.1:{server.port}")
        assert embeddings.embed_documents(["a", "b"])[1] == embeddings.embed_query("b")


def test_ollamas_command_line(address, tmp_path):
    def ollama(*arguments):
        done = subprocess.run(
            [command, *arguments], env=env, input="", capture_output=True, text=True
        )
        return done.stdout + done.stderr * bool(done.returncode)

    require(command := shutil.which("ollama"), "ollama is not on the PATH")
    env = {"HOME": str(tmp_path), "OLLAMA_HOST": address, "TERM": "xterm"}
    assert ollama("list").splitlines()[1].startswith("m ")
    assert re.search(r"architecture +llama.*tools", ollama("show", "m"), re.DOTALL)
    assert ollama("run", "m", "Hi").strip() == HELLO
    assert "100% CPU" in ollama("ps")
    with pexpect.spawn(command, ["run", "m"], env=env, encoding="utf-8") as terminal:
        terminal.expect(">>> ")
        terminal.send("Hi\r")
        terminal.expect(" there.")
    ollama("stop", "m")
    eventually(lambda: "CPU" not in ollama("ps"))
    assert "jmodels pull" in ollama("pull", "gemma3")
    assert "jmodels rm" in ollama("rm", "m")
