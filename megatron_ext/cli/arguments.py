"""Checks of command-line values."""

from argparse import ArgumentTypeError

from data_pipeline.errors import InputError


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"it should be a whole number from 1 up, not {text!r}")
    return int(text)


def check_share(rank: int | None, ranks: int | None) -> None:
    if (rank, ranks) != (None, None) and rank not in range(ranks or 0):
        raise InputError("--rank goes with --ranks N, and runs from 0 to N - 1")
