"""Types of command-line values."""

from argparse import ArgumentTypeError


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"it should be a whole number from 1 up, not {text!r}")
    return int(text)
