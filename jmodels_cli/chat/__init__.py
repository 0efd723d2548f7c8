"""Turns a conversation into a prompt, and tokens into a reply with thinking and tool calls."""
