"""Reads and checks GGUF and safetensors files."""
