"""Finds, downloads, reads and checks model files."""
