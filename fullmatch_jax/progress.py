"""Progress bars for a terminal, which a page can show too."""

from collections.abc import Iterable
from typing import Any

import tqdm

_open_bars: dict[int, dict[str, Any]] = {}


class Bar(tqdm.tqdm):
    """Counts images, and appears only if they take a while."""

    def __init__(
        self, title: str, items: Iterable[Any] | None = None, total: int | None = None
    ) -> None:
        super().__init__(items, title, total, unit="image", delay=2)
        self._publish()

    def update(self, n: float | None = 1) -> Any:
        shown = super().update(n)
        self._publish()
        return shown

    def close(self) -> None:
        _open_bars.pop(id(self), None)
        super().close()

    def _publish(self) -> None:
        if not self.disable:
            _open_bars[id(self)] = {
                "title": self.desc,
                "done": self.n,
                "total": self.total,
                "seconds": self.format_dict["elapsed"],
            }


def current() -> dict[str, Any] | None:
    """Returns the latest open bar's `title`, `done`, `total` and `seconds` so far."""
    return next(reversed(list(_open_bars.values())), None)
