"""Seeded fuzzing of all that we parse, through to a forward pass. tests/slow/fuzz.py runs it.

A target is a function of a random generator and an empty folder. It may return or raise a
JModelsError, and anything else is a fault.
"""
