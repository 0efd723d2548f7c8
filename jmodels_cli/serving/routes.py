"""From a route and a body to a job."""

from jmodels_cli.generation.loaded_model import LoadedModel
from jmodels_cli.serving.chat import ChatJob
from jmodels_cli.serving.completions import CompletionJob
from jmodels_cli.serving.job import Job
from jmodels_cli.serving.requests import ApiError, Fields, as_api_errors

ROUTES: dict[str, type[ChatJob | CompletionJob]] = {
    "/v1/chat/completions": ChatJob,
    "/v1/completions": CompletionJob,
}


def prepare(
    model: LoadedModel, name: str, route: str, body: object, default_seed: int | None = None
) -> Job:
    """Checks everything, and computes nothing."""
    with as_api_errors(400):
        try:
            return ROUTES[route](model, name, Fields(body), default_seed)
        except RecursionError:
            raise ApiError("the request is nested too deeply") from None
