"""The error for mistakes that the user can fix."""


class InputError(Exception):
    """Bad input. The command line shows the message alone, so it names the cause and a fix in one line."""
