"""Users' own images: the one reader of folders and CSV files."""

from fullmatch_jax.data.photos.inputs import (
    Images,
    LabeledImages,
    Photo,
    is_path,
    list_images,
    list_splits,
)

__all__ = ["Images", "LabeledImages", "Photo", "is_path", "list_images", "list_splits"]
