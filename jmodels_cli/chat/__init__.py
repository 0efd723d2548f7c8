"""From a conversation to a prompt, and from tokens to a reply with its thinking and tool calls."""
