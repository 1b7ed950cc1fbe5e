"""Holds Ctrl-C, SIGTERM and SIGHUP back until the run has saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def deferred() -> Iterator[list[int]]:
    """Yields a list to which signals are added. A second Ctrl-C is not held back."""
    received: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    with contextlib.ExitStack() as stack:
        # Python lets only the main thread handle signals.
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                # Under nohup, a hangup is to be ignored.
                if (
                    number == signal.SIGHUP
                    and signal.getsignal(number) == signal.SIG_IGN
                ):
                    continue
                stack.callback(signal.signal, number, signal.signal(number, note))
        yield received


def as_exception(number: int) -> BaseException:
    """Returns the exception that ends a program as the signal would have."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
