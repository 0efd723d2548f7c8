"""Between text and tokens: tokenizers, chat templates and streaming output."""
