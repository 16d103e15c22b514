"""The testbeds' metrics. Their checkers work from the rules and the prompt, never from a generator's own answer."""
