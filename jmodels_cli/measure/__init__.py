"""What `bench`, `verify` and `info` find out about a model."""
