"""Defines the exceptions that end a command early for a reason other than a bug."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(Exception):
    """The input is bad. The command line shows only the message, so it names the cause and a fix in one line."""


class Diverged(InputError):
    """Training cannot go on from where it stands."""


@contextmanager
def about(key: str) -> Iterator[None]:
    """Prefix an InputError with the setting that caused it, which the code that raises it cannot know."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


class Stopped(Exception):
    """The work was asked to stop, and has saved all that it did."""

    STATUS = 75  # EX_TEMPFAIL: the job is unfinished, so jobs that depend on it must not start
