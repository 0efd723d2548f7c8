"""The pieces that architectures are built from, with GGUF's names for keys and tensors."""
