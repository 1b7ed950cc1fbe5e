"""The name of every file in a run folder."""

from etils import epath

from fullmatch_jax import files

RECORD = "run.json"
LOCK = ".lock"
LABELED_INDICES = "labeled_indices.npy"
LABELS = "labels.npy"  # Those images' classes, in the same order.
BACKBONE = "backbone"  # A copy of a pretrained one, with which the run needs no hub.
CHECKPOINTS = "checkpoints"
DAMAGED_CHECKPOINTS = "damaged"
METRICS = "metrics.jsonl"
TENSORBOARD = "tensorboard"
RESULT = "result.json"  # Written last, so it marks a finished run.
REPORT = "report.html"

# What `fit` adds.
PHOTOS = "photos.json"
SKIPPED = "skipped.csv"
CROSS_VALIDATION = "cross_validation.npy"
LABELS_ONLY = "labels_only"  # The run folder of the second model.
CHOICE = "choice.json"
HEAD = "head.npz"  # One that was solved for, in place of checkpoints.
NOVELTY = "novelty.npz"
EARLIER = "earlier"  # The fits that this one replaced, as run folders 1, 2 and so on.

# A new fit writes over the first of these, and removes the second in their order.
KEPT_FILES = (RECORD, LABELED_INDICES, LABELS, PHOTOS, SKIPPED, BACKBONE)
MODEL_FILES = (
    RESULT,
    CHECKPOINTS,
    HEAD,
    CHOICE,
    NOVELTY,
    CROSS_VALIDATION,
    LABELS_ONLY,
    METRICS,
    TENSORBOARD,
    DAMAGED_CHECKPOINTS,
    REPORT,
)


def is_run(folder: files.PathLike) -> bool:
    """Says whether a folder is a run's, and so holds none of the user's images."""
    path = files.absolute_path(folder)
    return all((path / name).exists() for name in (RECORD, LABELED_INDICES))


def is_finished(folder: epath.Path) -> bool:
    """Says whether training, and `fit`'s choice of a model, have ended."""
    return (folder / RESULT).exists()


def has_checkpoint(folder: epath.Path) -> bool:
    """Says whether training has saved a step."""
    return any(x.name.isdigit() for x in folder.glob(f"{CHECKPOINTS}/*"))


def kept_model(folder: epath.Path) -> epath.Path:
    """Returns the run folder of the model in use: this, or the one that `fit` kept."""
    is_inside = files.read_json(folder / CHOICE).get("kept") == LABELS_ONLY
    return folder / LABELS_ONLY if is_inside else folder
