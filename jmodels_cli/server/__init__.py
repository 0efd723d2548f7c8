"""The HTTP API, on Starlette and uvicorn."""
