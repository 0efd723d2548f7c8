"""From a prompt to a reply: the loop, with its sampling, drafters, scheduler and caches."""
