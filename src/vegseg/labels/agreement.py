"""Pixel-wise inter-annotator agreement."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vegseg._utils.files import PathLike, list_visible_files, to_path
from vegseg._utils.parallel import BLOCK_SIZE, map_blocks
from vegseg.errors import LabelError, format_list
from vegseg.labels.value_mapping import MaskValues, resolve_value_mappings
from vegseg.raster import RASTER_SUFFIXES, ClassRaster
from vegseg.schema import DEFAULT_CLASSES, IGNORE
from vegseg.tiling import Window


class Agreement(NamedTuple):
    """Fleiss's kappa and its components.

    Attributes:
        observed: The mean fraction of annotator pairs that agree on a pixel.
        expected: The fraction that is expected to agree by chance.
        marginals: Each class's fraction of all labels.
        pixels: The number of pixels that every annotator labelled. All other pixels are excluded.
    """

    observed: float
    expected: float
    marginals: dict[str, float]
    pixels: int

    @property
    def kappa(self) -> float:
        """The chance-corrected agreement, at most 1. It is NaN if only one class occurs."""
        return (self.observed - self.expected) / (1 - self.expected) if self.expected < 1 else float("nan")

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self._asdict().items())
        return f"Agreement(kappa={self.kappa:.4f}, {fields})"


def fleiss_kappa(
    annotations: Sequence[Any], *, classes: Sequence[str] = DEFAULT_CLASSES, mask_values: MaskValues | None = None
) -> Agreement:
    """Compute pixel-wise Fleiss's kappa for two or more annotators.

    Args:
        annotations: For each annotator, a mask (an array or a file), a list of masks, or a directory of masks.
        classes: The class names, in id order.
        mask_values: A mapping from mask values to class names, for masks that do not contain class ids.
    """
    if (rater_count := len(annotations)) < 2:
        raise LabelError(f"annotations must contain the masks of at least two annotators, not {rater_count}.")
    mask_sets = [_collect_masks(annotation) for annotation in annotations]
    if unmatched := sorted(set().union(*mask_sets) - set(mask_sets[0]).intersection(*mask_sets)):
        raise LabelError(f"Not every annotator has the masks {format_list(unmatched)}. Pass the same patches for each.")
    masks = [ClassRaster(mask_set[name]) for name in mask_sets[0] for mask_set in mask_sets]
    mappings = resolve_value_mappings(masks, list(map_blocks(ClassRaster.count_values, masks)), classes, mask_values)
    for index, mask in enumerate(masks):
        if not mask.grid.aligned_with((first := masks[index - index % rater_count]).grid):
            raise LabelError(f"{mask.name} and {first.name} are not on the same grid. Pass masks of the same patch.")

    def count_labels_and_agreements(task: tuple[int, Window]) -> np.ndarray:
        start, window = task
        ids = np.stack([masks[index].read(window, mappings[index]) for index in range(start, start + rater_count)])
        ids = ids[:, (ids != IGNORE).all(axis=0)]
        agreement_count = sum(np.count_nonzero(ids[:index] == ids[index]) for index in range(rater_count))
        return np.append(np.bincount(ids.ravel(), minlength=len(classes)), agreement_count)

    starts = range(0, len(masks), rater_count)
    tasks = [(start, window) for start in starts for window in masks[start].source.blocks(BLOCK_SIZE)]
    totals = sum(map_blocks(count_labels_and_agreements, tasks, progress="Comparing"))
    *label_counts, agreement_count = np.asarray(totals).tolist()
    if not (pixel_count := sum(label_counts) // rater_count):
        raise LabelError("No pixel is labelled by every annotator.")
    marginals = {name: count / sum(label_counts) for name, count in zip(classes, label_counts, strict=True)}
    observed = agreement_count / (pixel_count * rater_count * (rater_count - 1) / 2)
    return Agreement(observed, sum(fraction**2 for fraction in marginals.values()), marginals, pixel_count)


def _collect_masks(annotation: Any) -> dict[str, Any]:
    """Return one annotator's masks, keyed by relative path for a directory and otherwise by 1-based position."""
    if isinstance(annotation, PathLike) and (directory := to_path(annotation)).is_dir():
        paths = [path for path in list_visible_files(directory) if path.suffix.lower() in RASTER_SUFFIXES]
        if not paths:
            raise LabelError(f"{directory} contains no masks. For LabelMe files, pass the arrays from from_labelme.")
        return {path.relative_to(directory).with_suffix("").as_posix(): path for path in paths}
    if isinstance(annotation, np.ndarray):
        annotation = [annotation.reshape(-1, annotation.shape[-1]) if annotation.ndim > 1 else annotation[:, None]]
    masks = [annotation] if isinstance(annotation, PathLike) else annotation
    return {f"number {position}": mask for position, mask in enumerate(masks, 1)}
