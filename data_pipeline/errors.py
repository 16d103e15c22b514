"""The ways in which a command ends early with no fault of its own."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(Exception):
    """Bad input. The command line shows the message alone, so it names the cause and a fix in one line."""


@contextmanager
def about(key: str) -> Iterator[None]:
    """Names the setting that an error comes from, where the code that raises it cannot know."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


class Stopped(Exception):
    """The work was asked to stop, and has saved all that it did."""

    STATUS = 75  # EX_TEMPFAIL: not finished, so that what depends on it does not start
