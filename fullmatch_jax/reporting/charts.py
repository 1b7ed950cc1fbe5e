"""Charts of several runs' metrics."""

import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fullmatch_jax.methods.objectives import TOP_KS

Lines = Sequence[Mapping[str, Any]]  # A run's metrics.jsonl.

# Each chart's metric, its title, and the factor that gives its unit.
_CURVES = (
    ("top1", "Test accuracy (%)", 1),
    ("balanced_accuracy", "Balanced test accuracy (%)", 1),
    ("val_top1", "Validation accuracy (%)", 1),
    ("loss", "Loss", 1),
    ("accepted", "Images with a pseudo-label (%)", 100),
    ("pseudo_label_accuracy", "Accuracy of pseudo-labels (%)", 100),
    ("k", "Adaptive k", 1),
    ("negative_labels", "Negative labels per image", 1),
    ("negative_label_accuracy", "Accuracy of negative labels (%)", 100),
)
_EARLY_STEPS = 1024
# Okabe and Ito's, which colorblind readers can tell apart.
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")


def draw(
    runs: Mapping[str, Lines], entropies: Mapping[str, np.ndarray]
) -> Iterator[tuple[str, Figure]]:
    """Yields a name and a figure for each chart that some run has data for."""
    charts = [(metric, _curve(runs, metric, *rest)) for metric, *rest in _CURVES]
    charts += [
        ("early_top_k", _early_top_k(runs)),
        ("entropy", _entropy(list(runs), entropies)),
    ]
    return ((name, _finish(axes)) for name, axes in charts if axes.lines)


def draw_bands(
    groups: Mapping[str, Sequence[Lines]], score: str
) -> Iterator[tuple[str, Figure]]:
    """Is like `draw`, for the mean of each group's runs and their sample deviation.

    Each metric is drawn by steps, and `score` by time too.
    """
    curves = {score: (score, 1)} | {name: (title, x) for name, title, x in _CURVES}
    charts = [(metric, metric, "Step", _steps) for metric in curves]
    charts.append((f"{score}_by_time", score, "Minutes, without start-up", _minutes))
    for name, metric, x_label, find_x in charts:
        title, factor = curves[metric]
        axes = _blank(title, x_label)
        for i, (label, runs) in enumerate(groups.items()):
            points = [_points(lines, find_x(lines), metric, factor) for lines in runs]
            if points := [x for x in points if x.size]:
                _band(axes, points, label=label, **_style(i))
        if axes.lines:
            yield name, _finish(axes)


def _steps(lines: Lines) -> np.ndarray:
    return np.array([line["step"] for line in lines])


def _minutes(lines: Lines) -> np.ndarray:
    # A line that was written again after a kill has no speed.
    speeds = [line.get("steps_per_second", np.inf) for line in lines]
    return np.cumsum(np.diff(_steps(lines), prepend=0) / speeds) / 60


def _points(lines: Lines, xs: np.ndarray, metric: str, factor: float) -> np.ndarray:
    """Returns `[2, count]`: the step or time and the metric, where a line has it."""
    pairs = zip(xs, lines, strict=True)
    return np.transpose([(x, factor * y[metric]) for x, y in pairs if metric in y])


def _band(axes: Axes, runs: Sequence[np.ndarray], **style: Any) -> None:
    # Runs may differ in length, so they are compared at equal fractions of it.
    # The sparsest run decides which, so that no score is made up for it.
    sparsest = min((xs for xs, _ in runs), key=len)
    fractions = sparsest / sparsest[-1]
    values = np.array([np.interp(fractions * xs[-1], xs, ys) for xs, ys in runs])
    xs, mean = fractions * np.mean([xs[-1] for xs, _ in runs]), values.mean(axis=0)
    axes.plot(xs, mean, marker="o" if len(xs) < 12 else "", markersize=3, **style)
    if len(runs) > 1:
        spread = values.std(axis=0, ddof=1)
        axes.fill_between(
            xs, mean - spread, mean + spread, color=style["color"], alpha=0.15, lw=0
        )


def _curve(runs: Mapping[str, Lines], metric: str, title: Any, factor: Any) -> Axes:
    axes = _blank(title, "Step")
    for i, (name, lines) in enumerate(runs.items()):
        _plot(axes, lines, metric, factor, label=name, **_style(i))
    return axes


def _early_top_k(runs: Mapping[str, Lines]) -> Axes:
    axes = _blank("Top-k accuracy at the start (%)", "Step")
    for i, (name, lines) in enumerate(runs.items()):
        early = [line for line in lines if line["step"] <= _EARLY_STEPS]
        for k, dashes in zip(TOP_KS, ("-", "--", "-.", ":"), strict=True):
            style = _style(i) | {"linestyle": dashes}
            # Each run is named once, and each k once.
            label = f"{name}, k = 1"
            if k > 1:
                label = f"k = {k}" if len(axes.lines) < len(TOP_KS) else " "
            _plot(axes, early, f"unlabeled_top{k}", 100, label=label, **style)
    return axes


def _entropy(names: list[str], entropies: Mapping[str, np.ndarray]) -> Axes:
    axes = _blank(
        "Held-out images by entropy (%)", "Entropy of the prediction, in nats"
    )
    axes.set_yscale("symlog", linthresh=1)  # Nearly all fall in the first bin.
    axes.yaxis.set_major_formatter("{x:g}")
    edges = np.linspace(
        0, max((x.max() for x in entropies.values()), default=0) + 1e-6, 21
    )
    for name, values in entropies.items():
        percents = 100 * np.histogram(values, edges)[0] / len(values)
        axes.step(
            edges, [*percents, 0], where="post", label=name, **_style(names.index(name))
        )
    return axes


def _plot(axes: Axes, lines: Lines, metric: str, factor: float, **style: Any) -> None:
    if points := [(x["step"], factor * x[metric]) for x in lines if metric in x]:
        marker = "o" if len(points) < 12 else ""
        axes.plot(*zip(*points, strict=True), marker=marker, markersize=3, **style)


def render(figure: Figure, format: str) -> bytes:
    """Returns a figure as a file's content."""
    content = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "", "svg.fonttype": "none"}):
        figure.savefig(content, format=format)
    return content.getvalue()


def _blank(title: str, x_label: str) -> Axes:
    figure = Figure(figsize=(4, 2.8), layout="constrained")
    axes = figure.add_subplot(title=title, xlabel=x_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def _style(index: int) -> dict[str, Any]:
    turn, place = divmod(index, len(_COLORS))
    return {"color": _COLORS[place], "linestyle": ("-", "--", ":")[turn % 3]}


def _finish(axes: Axes) -> Any:
    named = [line for line in axes.lines if line.get_label() != " "]
    # With a space in front, since Matplotlib hides a name that starts with "_".
    names = [f" {line.get_label()}" for line in named]
    for text in axes.legend(named, names, fontsize=7, frameon=False).get_texts():
        text.set_parse_math(False)  # A run's name may have dollar signs.
    return axes.figure
