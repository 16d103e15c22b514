"""Checks command-line values, and declares subcommands."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from typing import Any

from data_pipeline.errors import InputError


def add_command(commands: Any, name: str, run: str, summary: str, *parents: ArgumentParser) -> Callable[..., Any]:
    """Add a subcommand that calls `run`, a `module:function` in this package, and return its `add_argument`."""
    parser = commands.add_parser(name, parents=parents, help=summary)
    parser.set_defaults(run=run)
    return parser.add_argument


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"it should be a whole number from 1 up, not {text!r}")
    return int(text)


def check_share(rank: int | None, ranks: int | None) -> None:
    if (rank, ranks) != (None, None) and rank not in range(ranks or 0):
        raise InputError("--rank goes with --ranks N, and runs from 0 to N - 1")
