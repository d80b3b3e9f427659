"""Writing a calibration: its file, its overlays, and the sentences that sum it up."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from carla_sync.alignment.drawing import draw_points
from carla_sync.calibration.held_out import Comparison
from carla_sync.calibration.uncertainty import ROTATION_LIMIT_DEG, Uncertainty
from carla_sync.dataset.images import as_bgr
from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.files.output import require_new_folder
from carla_sync.files.text import file_names
from carla_sync.geometry.camera_model import InView
from carla_sync.geometry.transforms import Array

CAMERA_FRAME = "the camera's optical frame"
WITHIN_CHANCE = ", a gap that chance could give"


class Overlay(NamedTuple):
    """Two BGR pictures of one view."""

    name: str
    before: Array
    after: Array


class Report(NamedTuple):
    """What a command prints. With `--json` it prints the content of its file instead."""

    lines: list[str]
    warnings: list[str]


class Output:
    """A result file, and beside it a folder of overlays. Make it before the work starts: it
    refuses a path that is taken."""

    def __init__(self, path: Path) -> None:
        if path.exists() or path.is_symlink():
            raise BadInputError(
                f"{path} already exists and is never overwritten; choose a new path."
            )
        self.path = path
        self.overlays = path.parent / f"{path.stem}_overlays"
        require_new_folder(self.overlays)

    def write(self, text: str, overlays: Iterable[Overlay]) -> None:
        """The file comes last, so that it is there only if everything is."""
        names: list[str] = []
        try:
            self.overlays.mkdir(parents=True, exist_ok=True)
            for name, before, after in overlays:
                names.append(name)
                for when, picture in (("before", before), ("after", after)):
                    path = self.overlays / f"{file_names(names)[-1]}_{when}.jpg"
                    path.write_bytes(cv2.imencode(".jpg", picture)[1].tobytes())
            with self.path.open("x", encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            raise CarlaSyncError(
                f"Cannot write {error.filename or self.path}: {error.strerror}; choose a new path."
            ) from None


def cloud_picture(image: Array, seen: InView, depth_gain: float = 1.0) -> Array:
    """The colours span a street, and `depth_gain` spreads them over a smaller scene."""
    canvas = as_bgr(image)
    draw_points(canvas, seen._replace(depth_m=seen.depth_m * depth_gain))
    return canvas


def plain(values: Any, digits: int = 6) -> Any:
    """A number or an array, as YAML and JSON take it. What is not finite becomes None."""
    array = np.asarray(values, float)
    return np.where(np.isfinite(array), array.round(digits) + 0.0, np.array(None)).tolist()


def deviation_entries(uncertainty: Uncertainty) -> dict[str, Any]:
    """About and along the axes of the frame that the transform leads to."""
    return {
        "rotation_deg": plain(uncertainty.rotation_deg),
        "translation_m": plain(uncertainty.translation_m),
    }


def undetermined_entries(uncertainty: Uncertainty) -> list[dict[str, Any]]:
    return [
        {"kind": weak.kind, "axis": plain(weak.axis, 3), "deviation": plain(weak.deviation)}
        for weak in uncertainty.undetermined
    ]


def undetermined_warnings(uncertainty: Uncertainty, frame: str, fix: str) -> list[str]:
    """The caller says why a whole part is unknown."""
    return [
        f"The data leaves {weak.describe(frame)} undetermined, so do not rely on it; {fix}."
        for weak in uncertainty.undetermined
        if weak.kind not in uncertainty.unknown
    ]


def transform_lines(a_from_b: Array, uncertainty: Uncertainty, a: str, b: str) -> Iterator[str]:
    """The position is that of `a_from_b`, so that its axes are those of the deviations."""

    def spread(deviation: float, limit: float) -> str:
        return f"+/- {deviation:.4f}" if deviation <= limit else "(undetermined)"

    shifts = (spread(d, uncertainty.translation_limit_m) for d in uncertainty.translation_m)
    place = zip("xyz", a_from_b[:3, 3], shifts, strict=True)
    yield f"{b} in {a}, m: " + ", ".join(f"{axis} {m:.4f} {shift}" for axis, m, shift in place)
    quaternion = Rotation.from_matrix(a_from_b[:3, :3]).as_quat()
    yield "Rotation, quaternion x y z w: " + " ".join(f"{part:.5f}" for part in quaternion)
    turns = (spread(d, ROTATION_LIMIT_DEG) for d in uncertainty.rotation_deg)
    yield "  degrees: " + ", ".join(f"about {x} {t}" for x, t in zip("xyz", turns, strict=True))


def start_name(initial: Path | None) -> str:
    return str(initial or "the recorded transform")


def comparison_entries(comparison: Comparison, start: str) -> dict[str, Any]:
    return {"source": start, "error": plain(comparison.before), "improved": comparison.improved}


def verdict(comparison: Comparison, start: str, unit: str, scale: float = 1.0) -> str:
    """`scale` turns the errors into `unit`."""
    before, after = (f"{error * scale:.2f} {unit}" for error in comparison[:2])
    if comparison.improved:
        return f"This improves on {start}: the error falls from {before} to {after}."
    doubt = WITHIN_CHANCE if comparison.after < comparison.before else ""
    return f"This is no better than {start} ({after} against {before}{doubt}); keep that."
