"""A device runs programs, and a program is a graph of native operations over packed weights."""
