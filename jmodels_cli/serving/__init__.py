"""OpenAI's protocol as plain data, and the HTTP server and batch jobs that speak it."""
