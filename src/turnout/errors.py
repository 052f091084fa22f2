"""The error for bad input."""


class InputError(ValueError):
    """Something that the user gave is wrong, and the message says what.

    The server answers it with a 400. Any other ValueError is a fault of Turnout's, and gets a logged 500.
    """
