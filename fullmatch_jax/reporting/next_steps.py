"""What the user of a `fit` should do next, the most useful first."""

import shlex
from typing import Any, NamedTuple

_WIDE_INTERVAL = 15  # In points.
_WEAK_RECALL, _MAX_LISTED = 70, 3


class Step(NamedTuple):
    """A sentence or two, and any command that does what they say."""

    text: str
    command: str = ""


def next_steps(run: str, result: dict[str, Any], num_doubtful: int) -> list[Step]:
    """Takes the run folder's path, its result, and how many labels are in doubt."""
    steps = []
    if num_doubtful:
        text = (
            "Check the doubtful labels below. With few labels, a wrong one costs much."
        )
        steps.append(Step(text))
    weak = [name for name, x in result.get("recalls", {}).items() if x < _WEAK_RECALL]
    if weak or not result.get("scored_on"):
        text = "Label more photos"
        text += f", above all of {', '.join(weak[:_MAX_LISTED])}." if weak else "."
        steps.append(
            Step(
                f"{text} The labeling page picks the most useful.",
                "fullmatch label PHOTOS",
            )
        )
    low, high = result.get("balanced_interval") or (0, 100)
    command = shlex.join(["fullmatch", "evaluate", run, "--test", "NEW_PHOTOS"])
    if result.get("scored_on") not in ("test", "validation"):
        text = (
            "Score it on photos drawn at random. Cross-validation holds only for "
            "photos like the labeled ones, and is too low if those were suggested."
        )
        steps.append(Step(text, command))
    elif high - low > _WIDE_INTERVAL:
        text = f"Score it on more photos: the interval is {high - low:.0f} points wide."
        steps.append(Step(text, command))
    command = shlex.join(["fullmatch", "export", run, "--output", "model.onnx"])
    return [*steps, Step("When it is good enough, export it.", command)]
