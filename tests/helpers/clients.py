"""The official clients, pointed at a server on loopback. Their types check every response."""

import anthropic
import ollama
import openai

STRICT = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}


def openai_client(server):
    plain = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", http_client=plain, **STRICT)


def anthropic_client(server):
    plain = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(
        base_url=f"http://127.0.0.1:{server.port}", http_client=plain, **STRICT
    )


def ollama_client(server):
    return ollama.Client(f"http://127.0.0.1:{server.port}", trust_env=False)
