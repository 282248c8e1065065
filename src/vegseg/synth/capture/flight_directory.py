"""The output directory of a flight: a subdirectory per modality, the poses, and a manifest of the settings."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vegseg._utils.files import check_writable, remove_partial_files
from vegseg._utils.job_manifest import JobManifest
from vegseg.errors import FileError, OptionError, check_choice
from vegseg.raster import Grid, create_raster
from vegseg.raster.io.png_jpeg import write_png
from vegseg.schema import RGBN, LandClass
from vegseg.synth.rendering.renderer import View

FORMAT_VERSION = 1
MANIFEST_FILENAME, POSES_FILENAME = "flight.json", "poses.csv"

Modality = Callable[[View], np.ndarray]
Modalities = Sequence[str | Mapping[str, Modality]] | Mapping[str, Modality]

_REQUIRED_MODALITIES = ("rgb", "depth", "labels")
_BUILTIN_MODALITIES = (*_REQUIRED_MODALITIES, "depth_m", "nir", "normals", "instances")


def read_manifest(directory: Path) -> dict[str, Any] | None:
    """Return the parsed manifest ``flight.json`` of ``directory``, or None if it does not exist."""
    manifest = _create_manifest(directory)
    return manifest.read(_parse_payload) if manifest.path.exists() else None


def _create_manifest(directory: Path) -> JobManifest:
    return JobManifest(directory / MANIFEST_FILENAME, "flight", FORMAT_VERSION, FileError)


def _parse_payload(payload: dict[str, Any]) -> dict[str, Any]:
    classes = [LandClass(str(name), (red, green, blue)) for name, (red, green, blue) in payload["classes"]]
    frames, modalities = int(payload["frames"]), [_validate_modality_name(name) for name in payload["modalities"]]
    return {"settings": dict(payload["settings"]), "classes": classes, "frames": frames, "modalities": modalities}


def _validate_modality_name(name: str) -> str:
    if not re.fullmatch(r"[a-z]\w*", str(name)):
        raise OptionError(f"{name!r} is not a valid directory name for a modality. Use a name such as 'thermal'.")
    return name


class FrameWriter:
    """Writes the files of each frame to the output directory of a flight."""

    def __init__(self, directory: Path, classes: Sequence[LandClass], calibration_m: float, extras: Modalities) -> None:
        self.directory, self.classes, self.calibration_m = directory, classes, calibration_m
        self.modalities: dict[str, Modality | None] = dict.fromkeys(_REQUIRED_MODALITIES)
        for modality in [extras] if isinstance(extras, str | Mapping) else extras:
            for name, function in modality.items() if isinstance(modality, Mapping) else [(modality, None)]:
                if function is None:
                    check_choice("modality", name, _BUILTIN_MODALITIES)
                elif name in _BUILTIN_MODALITIES or not callable(function):
                    raise OptionError(f"The custom modality {name} requires a new name and a function of a View.")
                self.modalities[_validate_modality_name(name)] = function

    def prepare_directory(self, settings: Mapping[str, Any], frame_count: int, *, overwrite: bool) -> int:
        """Check that the directory is unused or contains this flight. Write the manifest, and return ``frames``."""
        manifest = _create_manifest(self.directory)
        check_writable(manifest.path)
        previous = read_manifest(self.directory)
        tracked = previous["modalities"] if previous else []
        untracked = [self.directory / name for name in self.modalities if name not in tracked]
        manifest.check_untracked_paths(path for path in untracked if any(path.glob("[!.]*")))
        manifest.check_untracked_paths([] if previous else [self.directory / POSES_FILENAME])
        if previous and overwrite:
            for frame_number in range(1, previous["frames"] + 1):
                for path in (path for name in tracked for path in self._get_paths(name, frame_number)):
                    path.unlink(missing_ok=True)
            tracked = []
        elif previous:
            manifest.check_settings(previous["settings"], settings, "Pass overwrite=True to replace it")
            frame_count = max(frame_count, previous["frames"])
        modalities = list(dict.fromkeys([*tracked, *self.modalities]))
        manifest.write({"frames": frame_count, "modalities": modalities, "classes": self.classes, "settings": settings})
        return frame_count

    def _get_paths(self, name: str, frame_number: int) -> list[Path]:
        return [self.directory / name / f"{frame_number:05}{suffix}" for suffix in (".png", ".tif")]

    def list_missing_modalities(self, frame_number: int) -> list[str]:
        """Return the modalities that have no file for the frame yet."""
        return [name for name in self.modalities if not any(map(Path.exists, self._get_paths(name, frame_number)))]

    def write_frame(self, frame_number: int, view: View) -> None:
        """Write the frame's missing modalities: as PNG if that is lossless for the array, and otherwise as TIFF."""
        for name in self.list_missing_modalities(frame_number):
            values, bands = self._compute_modality(name, view)
            png_path, tiff_path = paths = self._get_paths(name, frame_number)
            for path in paths:
                remove_partial_files(path)
            if values.dtype in (np.uint8, np.uint16) and len(values) in (1, 3):
                palette = [land_class.color for land_class in self.classes] if name == "labels" else None
                write_png(png_path, values, bands=bands, palette=palette)
            else:
                grid = Grid(*values.shape[1:])
                nodata = np.nan if values.dtype.kind == "f" else None
                options: dict[str, Any] = {"dtype": values.dtype.name, "nodata": nodata, "overviews": False}
                with create_raster(tiff_path, grid, bands=bands, **options) as write_window:
                    write_window(grid.window, values)

    def _compute_modality(self, name: str, view: View) -> tuple[np.ndarray, Sequence[str]]:
        """Return the band-first array of the modality ``name``, and its band names."""
        if function := self.modalities[name]:
            values = np.asarray(function(view))
            if values.ndim not in (2, 3) or values.shape[-2:] != view.labels.shape or values.dtype.kind not in "buif":
                raise OptionError(
                    f"The modality {name} must return a numeric array of shape {view.labels.shape}, with an optional "
                    f"leading band axis, not {values.dtype} of shape {values.shape}."
                )
            values = values.astype({"b": np.uint8, "f": np.float32}.get(values.dtype.kind, values.dtype))
            values = values.reshape(-1, *view.labels.shape)
            return values, [name] if len(values) == 1 else [f"{name}_{band + 1}" for band in range(len(values))]
        match name:
            case "rgb":
                return view.image[:3], RGBN[:3]
            case "normals":
                return np.rint(127.5 * (1 + view.normals)).astype(np.uint8), ("east", "north", "up")
            case "nir":
                values = view.image[3]
            case "depth":
                values = np.rint(65535 * view.depth(self.calibration_m)).astype(np.uint16)
            case "depth_m":
                values = np.where(np.isinf(view.depth_m), np.float32("nan"), view.depth_m)
            case _:
                values = getattr(view, name)
        return values[None], [name]
