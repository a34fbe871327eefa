"""The one exception that stands for a user's mistake."""


class InputError(ValueError):
    """Bad input. The command line prints the message alone and exits with 2."""
