"""Packs weights and runs forward passes. The only part that touches the native library."""
