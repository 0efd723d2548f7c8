"""/v1/completions"""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from jmodels_cli.generation.loaded_model import LoadedModel
from jmodels_cli.generation.result import TokenLogProbabilities
from jmodels_cli.serving.job import Job, Json
from jmodels_cli.serving.requests import MAX_CHOICES, MAX_TOP_LOGPROBS, Fields, choice_options

DEFAULT_MAX_TOKENS = 16  # as OpenAI has it


class CompletionJob(Job):
    ID_PREFIX, WHOLE_OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, model: LoadedModel, name: str, fields: Fields, default_seed: int | None
    ) -> None:
        super().__init__(fields, name)
        self._tokenizer = model.tokenizer
        prompts, self._echoes = _prompts(fields), fields.flag("echo", False)
        self._top = fields.integer("logprobs", None, 0, MAX_TOP_LOGPROBS)
        choices = choice_options(fields, DEFAULT_MAX_TOKENS, default_seed)
        fields.finish()
        if len(prompts) * len(choices) > MAX_CHOICES:
            raise fields.error("prompt", f"and n together must make {MAX_CHOICES} choices or fewer")

        self._choices_per_prompt = len(choices)
        self._prompts: list[tuple[str, list[int]]] = []
        for given in prompts:
            prompt = model.plain_prompt(given)
            text = given if isinstance(given, str) else model.tokenizer.decode(prompt.tokens)
            for options in choices:
                options["logprobs"] = self._top
                options["prompt_logprobs"] = self._echoes and self._top is not None
                self.generations.append(model.start(prompt, options))
                self._prompts.append((text, prompt.tokens))

    def _whole_choice(self, index: int) -> Json:
        chunks = list(self._choice_chunks(index))
        scores = [chunk["logprobs"] for chunk in chunks]
        merged = scores[0] and {
            key: [item for part in scores for item in part[key]] for key in scores[0]
        }
        return chunks[-1] | {"text": "".join(chunk["text"] for chunk in chunks), "logprobs": merged}

    def _choice_chunks(self, index: int) -> Iterator[Json]:
        generation, (prompt, tokens) = self.generations[index], self._prompts[index]
        offset, is_echo_due = len(prompt), self._echoes
        while True:
            _, piece = next(generation.parts, (None, None))  # a plain prompt has no thinking
            if is_echo_due:  # the prompt's scores are known once it has been read
                scores = [None, *generation.prompt_logprobs]
                yield {"text": prompt, "logprobs": self._logprobs(tokens, scores, 0)}
                is_echo_due = False
            entries = generation.new_logprobs()
            logprobs = self._logprobs([entry["token_id"] for entry in entries], entries, offset)
            offset += sum(map(len, logprobs["tokens"])) if logprobs else 0
            if piece is None:
                yield {
                    "text": "",
                    "logprobs": logprobs,
                    "finish_reason": generation.result().finish_reason,
                }
                return
            yield {"text": piece, "logprobs": logprobs}

    def _logprobs(
        self, tokens: list[int], entries: Sequence[TokenLogProbabilities | None], offset: int
    ) -> Json | None:
        """The first token of a prompt has no entry."""
        if self._top is None:
            return None
        texts = list(map(self._text, tokens))
        return {
            "tokens": texts,
            "text_offset": list(accumulate(map(len, texts), initial=offset))[:-1],
            "token_logprobs": [entry and entry["logprob"] for entry in entries],
            "top_logprobs": [entry and self._alternatives(entry) for entry in entries],
        }

    def _alternatives(self, entry: TokenLogProbabilities) -> dict[str, float]:
        """With the token itself. Where two print alike, the likelier one stands."""
        alternatives: dict[str, float] = {}
        for item in *entry["top_logprobs"], entry:
            alternatives.setdefault(self._text(item["token_id"]), item["logprob"])
        return alternatives

    def _text(self, token: int) -> str:
        return self._tokenizer.piece(token).decode(errors="replace")


def _prompts(fields: Fields) -> list[str | list[int]]:
    prompt = fields.take("prompt")
    is_several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    prompts = prompt if is_several else [prompt]
    if not all(isinstance(item, str | list) for item in prompts):
        raise fields.error("prompt", "must be a string, a list of token ids, or a list of those")
    return list(prompts)
