"""All that jmodels asks of the operating system."""
