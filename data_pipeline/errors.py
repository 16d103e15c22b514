"""The ways in which a command ends early with no fault of its own."""


class InputError(Exception):
    """Bad input. The command line shows the message alone, so it names the cause and a fix in one line."""


class Stopped(Exception):
    """The work was asked to stop, and has saved all that it did."""

    STATUS = 75  # EX_TEMPFAIL: not finished, so that what depends on it does not start
