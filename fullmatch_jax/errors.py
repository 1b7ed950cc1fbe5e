"""The errors that commands report in one line, with no traceback."""


class InputError(ValueError):
    """A setting, file or folder that the user has to change."""


class UnreadableImageError(InputError):
    """An image that cannot be read or decoded."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"Cannot decode {name}: {reason.rstrip('.')}.")
        self.name, self.reason = name, reason.rstrip(".")


class DivergenceError(FloatingPointError):
    """The loss or the weights stopped being finite."""
