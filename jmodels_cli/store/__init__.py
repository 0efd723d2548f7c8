"""From a model's name to its weights: the hub, conversion, packed files and the cache folder."""
