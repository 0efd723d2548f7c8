"""Brings a JSON schema into the normal form that grammar.py writes rules for."""
