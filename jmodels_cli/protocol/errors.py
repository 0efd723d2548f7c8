"""From whatever goes wrong to an error in OpenAI's shape."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jmodels_cli.errors import JModelsError
from jmodels_cli.generation.schema import SchemaError
from jmodels_cli.text.context import ContextError


class ApiError(JModelsError):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }


@contextmanager
def as_api_errors(status: int) -> Iterator[None]:
    try:
        yield
    except ApiError:
        raise
    except SchemaError as error:
        raise ApiError(f"response_format: {error}", "response_format") from None
    except ContextError as error:
        raise ApiError(str(error), code="context_length_exceeded") from None
    except JModelsError as error:
        raise ApiError(str(error), status=status) from None
