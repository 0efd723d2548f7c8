"""OpenAI's requests and responses as plain data, for `serve` and `batch` alike."""
