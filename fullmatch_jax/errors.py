"""The errors that commands report in one line, with no traceback."""


class InputError(ValueError):
    """A setting, file or folder that the user has to change."""


class DivergenceError(FloatingPointError):
    """The loss or the weights stopped being finite."""
