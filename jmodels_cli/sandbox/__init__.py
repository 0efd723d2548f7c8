"""Runs strangers' programs, which chat templates and JSON schemas are, in a process of their own.

`10 ** 10 ** 10` is a single step of Python's, and a long chain of `$ref` overflows the stack of
llguidance's compiler. Only the system can stop those, and only with their process.
"""
