"""What `bench`, `verify`, `perplexity` and `info` find out about a model."""
