"""A model's chat template, which runs in a sandbox."""

from jmodels_cli.errors import JModelsError
from jmodels_cli.sandbox.process import Sandbox, SandboxError


class ChatTemplate:
    """Compiled on first use, so a broken one does not stand in the way of a raw prompt."""

    def __init__(self, source: str) -> None:
        self._source, self._sandbox = source, Sandbox("templates")

    def close(self) -> None:
        self._sandbox.close()

    def render(self, **variables: object) -> str:
        try:
            reply: dict[str, str] = self._sandbox.run(self._source, variables)
        except SandboxError as error:
            raise JModelsError(
                f"the model's chat template failed ({error}); --raw runs without it"
            ) from None
        if "refusal" in reply:
            raise JModelsError(
                f"the model's chat template refuses these messages: {reply['refusal']!r}"
            )
        return reply["text"]
