"""From a route and a body to a job, and from whatever goes wrong to an error in OpenAI's shape."""

from collections.abc import Iterator
from contextlib import contextmanager

from jmodels_cli.errors import JModelsError
from jmodels_cli.generation.schema import SchemaError
from jmodels_cli.model import ContextError, Model
from jmodels_cli.protocol.chat import ChatJob
from jmodels_cli.protocol.completions import CompletionJob
from jmodels_cli.protocol.fields import ApiError, Fields
from jmodels_cli.protocol.job import Job

ROUTES: dict[str, type[ChatJob | CompletionJob]] = {
    "/v1/chat/completions": ChatJob,
    "/v1/completions": CompletionJob,
}


def prepare(
    model: Model, name: str, route: str, body: object, default_seed: int | None = None
) -> Job:
    """Checks everything, and computes nothing."""
    with as_api_errors(400):
        try:
            return ROUTES[route](model, name, Fields(body), default_seed)
        except RecursionError:
            raise ApiError("the request is nested too deeply") from None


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
        raise ApiError(str(error)[:1000], status=status) from None
