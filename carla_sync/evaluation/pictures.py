"""Draws what a detector found and missed in a frame, on the image or from above."""

from collections.abc import Iterable
from typing import NamedTuple

import cv2
import numpy as np

from carla_sync.dataset.cameras.image_display import as_bgr
from carla_sync.evaluation.scenes import FURTHEST_M, Labels
from carla_sync.geometry.transforms import Array, inverse, transform_points

Colour = tuple[int, int, int]

_FOUND, _MISSED, _NOT_COUNTED = (90, 210, 90), (70, 70, 255), (150, 150, 150)
_CORRECT, _FALSE, _WHITE = (255, 200, 80), (0, 220, 255), (255, 255, 255)
_LEGEND = {
    "object found": _FOUND,
    "object missed": _MISSED,
    "object not counted": _NOT_COUNTED,
    "correct detection": _CORRECT,
    "false detection": _FALSE,
}
_BACKGROUND, _GRID, _POINTS = 24, (56, 56, 56), (105, 105, 105)
_SIDE_PX, _HEADING_PX = 1000, 52
_PX_PER_M = _SIDE_PX / (2 * (FURTHEST_M + 3))
_FONT, _FONT_SCALE = cv2.FONT_HERSHEY_SIMPLEX, 0.45
# Around a box, in shares of its size. In 3D it starts at the centre, to show the heading.
_FOOTPRINT = np.array([(0, 0), (1, 0), (1, 1), (-1, 1), (-1, -1), (1, -1), (1, 0)]) / 2
_RECTANGLE = np.array([(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)])


class Outcome(NamedTuple):
    """Holds a frame's objects and detections, and which of them were matched."""

    objects: Labels
    is_found: Array
    detections: Labels
    is_correct: Array


def draw_from_above(
    outcome: Outcome, level_from_vehicle: Array, clouds: Iterable[tuple[Array, Array]], title: str
) -> Array:
    """Draws a bird's-eye view, with the vehicle facing up and rings 10 m apart."""
    canvas = np.full((_SIDE_PX, _SIDE_PX, 3), _BACKGROUND, np.uint8)
    vehicle_from_level, middle = inverse(level_from_vehicle), _SIDE_PX // 2

    def pixels(level_from_own: Array, xyz: Array) -> Array:
        return (
            middle
            - transform_points(vehicle_from_level @ level_from_own, xyz)[:, 1::-1] * _PX_PER_M
        )

    def footprints(labels: Labels) -> list[Array]:
        shape = np.pad(_FOOTPRINT, ((0, 0), (0, 1)))
        return [
            pixels(*box) for box in zip(labels.boxes, shape * labels.sizes[:, None], strict=True)
        ]

    for radius_m in range(10, int(FURTHEST_M) + 1, 10):
        cv2.circle(canvas, (middle, middle), round(radius_m * _PX_PER_M), _GRID, 1, cv2.LINE_AA)
    for cloud in clouds:
        points = pixels(*cloud)
        columns, rows = points[((points >= 0) & (points < _SIDE_PX)).all(axis=1)].astype(int).T
        canvas[rows, columns] = _POINTS
    cv2.drawMarker(canvas, (middle, middle), _WHITE, cv2.MARKER_TRIANGLE_UP, 14, 2)
    _draw_boxes(canvas, outcome, footprints(outcome.objects), footprints(outcome.detections))
    return _with_heading(canvas, title)


def draw_on_image(outcome: Outcome, image: Array | None, title: str) -> Array:
    """Draws the boxes on the image, enlarged if it is small, or on a plain background."""
    if image is None:
        far_corners = outcome.objects.boxes[:, :2] + outcome.objects.boxes[:, 2:]
        width, height = far_corners.max(axis=0, initial=0).clip(_SIDE_PX / 2, 8192).astype(int)
        image = np.full((height + 10, width + 10), _BACKGROUND, np.uint8)
    scale = -(-_SIDE_PX // image.shape[1])
    canvas = cv2.resize(as_bgr(image), None, fx=scale, fy=scale, interpolation=cv2.INTER_NEAREST)

    def rectangles(labels: Labels) -> list[Array]:
        return [(box[:2] + _RECTANGLE * box[2:]) * scale for box in labels.boxes]

    _draw_boxes(canvas, outcome, rectangles(outcome.objects), rectangles(outcome.detections))
    return _with_heading(canvas, title)


def _draw_boxes(
    canvas: Array, outcome: Outcome, of_objects: list[Array], of_detections: list[Array]
) -> None:
    """Draws all the boxes, but labels only the errors, so that crowded frames stay readable."""
    objects, detections = outcome.objects, outcome.detections
    for i, outline in enumerate(of_objects):
        if objects.reasons[i]:
            _draw_box(canvas, outline, _NOT_COUNTED, 1)
        elif outcome.is_found[i]:
            _draw_box(canvas, outline, _FOUND, 2)
        else:
            _draw_box(canvas, outline, _MISSED, 2, objects.classes[i])
    for i, outline in enumerate(of_detections):
        if outcome.is_correct[i]:
            _draw_box(canvas, outline, _CORRECT, 1)
        else:
            label = f"{detections.classes[i]} {detections.scores[i]:.2f}"
            _draw_box(canvas, outline, _FALSE, 1, label, is_below=True)


def _draw_box(
    canvas: Array,
    outline: Array,
    colour: Colour,
    thickness: int,
    label: str = "",
    *,
    is_below: bool = False,
) -> None:
    corners = outline.clip(-30_000, 30_000).round().astype(np.int32)
    cv2.polylines(canvas, [corners], False, colour, thickness, cv2.LINE_AA)
    if label:
        left, top = corners.min(axis=0).tolist()
        _write(
            canvas, label, (left, int(corners[:, 1].max()) + 14 if is_below else top - 5), colour
        )


def _with_heading(canvas: Array, title: str) -> Array:
    heading, left = np.zeros((_HEADING_PX, *canvas.shape[1:]), np.uint8), 10
    _write(heading, title, (left, 20), _WHITE)
    for name, colour in _LEGEND.items():
        left += _write(heading, name, (left, 42), colour) + 24
    return np.vstack([heading, canvas])


def _write(canvas: Array, text: str, corner: tuple[int, int], colour: Colour) -> int:
    """Writes text on a black background, and returns its width in pixels."""
    (width, height), descent = cv2.getTextSize(text, _FONT, _FONT_SCALE, 1)
    left, base = corner
    cv2.rectangle(canvas, (left, base - height), (left + width, base + descent), (0, 0, 0), -1)
    cv2.putText(canvas, text, corner, _FONT, _FONT_SCALE, colour, 1, cv2.LINE_AA)
    return width
