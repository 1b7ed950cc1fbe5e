"""A run's copy of its pretrained backbone, with which it needs no hub."""

from etils import epath

from fullmatch_jax import files
from fullmatch_jax.models import pretrained
from fullmatch_jax.runs import layout


def has_copy(folder: epath.Path) -> bool:
    """Says whether a run folder has a whole copy."""
    return (folder / layout.BACKBONE / pretrained.WEIGHTS).exists()


def store(source: pretrained.Pretrained, folder: epath.Path) -> None:
    """Gives a run folder its copy, as hard links if another run's is at hand."""
    if has_copy(folder):
        return
    is_inner = folder.name == layout.LABELS_ONLY and layout.is_run(folder.parent)
    origin = folder.parent / layout.BACKBONE if is_inner else source.folder
    # A link to the hub's file or the user's would change when that does.
    if origin.name == layout.BACKBONE and layout.is_run(origin.parent):
        files.remove(folder / layout.BACKBONE)
        files.link_folder(origin, folder / layout.BACKBONE)
    else:
        source.copy_to(folder / layout.BACKBONE)
