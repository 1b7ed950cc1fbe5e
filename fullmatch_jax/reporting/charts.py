"""Charts of several runs' metrics."""

import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Lines = Sequence[Mapping[str, Any]]  # A run's metrics.jsonl.

# Each chart's metric, its title, and the factor that gives its unit.
_CURVES = (
    ("top1", "Test accuracy (%)", 1),
    ("val_top1", "Validation accuracy (%)", 1),
    ("loss", "Loss", 1),
    ("accepted", "Images with a pseudo-label (%)", 100),
    ("pseudo_label_accuracy", "Accuracy of pseudo-labels (%)", 100),
    ("k", "Adaptive k", 1),
)
# Okabe and Ito's, which colorblind readers can tell apart.
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")


def curves(runs: Mapping[str, Lines]) -> Iterator[tuple[str, Figure]]:
    """Yields the title and the figure of each metric that some run has logged."""
    for metric, title, factor in _CURVES:
        figure, axes = _blank(title, "Step")
        for i, (name, lines) in enumerate(runs.items()):
            points = [(x["step"], factor * x[metric]) for x in lines if metric in x]
            if points:
                marker = "o" if len(points) < 12 else ""
                x, y = zip(*points, strict=True)
                axes.plot(x, y, marker=marker, markersize=3, label=name, **_style(i))
        if axes.lines:
            yield title, _finish(figure, axes)


def render(figure: Figure, format: str) -> bytes:
    """Returns a figure as a file's content."""
    content = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "", "svg.fonttype": "none"}):
        figure.savefig(content, format=format)
    return content.getvalue()


def _blank(title: str, x_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4, 2.8), layout="constrained")
    axes = figure.add_subplot(title=title, xlabel=x_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return figure, axes


def _style(index: int) -> dict[str, Any]:
    turn, place = divmod(index, len(_COLORS))
    return {"color": _COLORS[place], "linestyle": ("-", "--", ":")[turn % 3]}


def _finish(figure: Figure, axes: Axes) -> Figure:
    # Named outright, since Matplotlib hides a name that starts with an underscore.
    legend = axes.legend(
        axes.lines, [f" {x.get_label()}" for x in axes.lines], fontsize=8, frameon=False
    )
    for text in legend.get_texts():
        text.set_parse_math(False)  # A run's name may have dollar signs.
    return figure
