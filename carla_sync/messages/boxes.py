"""Encodes and decodes the ground-truth boxes of objects and of traffic light heads.

vision_msgs has no field for a velocity, a point count, a visibility or being parked. The first
result of a detection is its class, with score 1; each further result, with score 0, has the name of
one such value as its class_id, and the value in its pose's position.
"""

import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from carla_sync.messages import cdr
from carla_sync.messages.cdr import DecodeError, Payload
from carla_sync.messages.motion import Placement

VELOCITY = "velocity"
LIDAR_POINTS = "lidar_points"
VISIBILITY = "visibility"
PARKED = "parked"
GOVERNS_EGO = "governs_ego"

_COUNT = struct.Struct("<I")
# A result's score, its pose, and a covariance of zero.
_RESULT = struct.Struct("<8d288x")
_NO_TURN = (0, 0, 0, 1)


class Box3D(NamedTuple):
    """Holds one object's 3D ground-truth box, with its class and velocity."""

    id: int
    class_name: str
    centre: Placement
    size_m: Sequence[float]
    velocity_m_s: Sequence[float]
    lidar_points: int | None
    is_parked: bool = False


class LightHead(NamedTuple):
    """Describes one signal head of a traffic light, which is the housing with the red, yellow and
    green lamps. A traffic light has one or more heads, which all show the same state."""

    light_id: int
    number: int
    # One of red, yellow, green and off.
    state: str
    centre: Placement
    size_m: Sequence[float]
    # If its light governs the ego, the distance along the lane from the ego to the stop line.
    stop_line_m: float | None = None


class Box2D(NamedTuple):
    """Holds one object's ground-truth box in an image, with its class and visibility."""

    id: int
    class_name: str
    centre_px: tuple[float, float]
    size_px: tuple[float, float]
    visibility: float

    @property
    def xyxy(self) -> tuple[float, float, float, float]:
        """Returns the left, top, right and bottom edges, measured from the image's corner and not
        from the first pixel's centre."""
        (u, v), (width, height) = self.centre_px, self.size_px
        left, top = u + 0.5 - width / 2, v + 0.5 - height / 2
        return left, top, left + width, top + height


def encode_boxes_3d(stamp_ns: int, frame_id: str, boxes: Iterable[Box3D]) -> bytes:
    detections = []
    for box in boxes:
        figures = {VELOCITY: box.velocity_m_s}
        if box.lidar_points is not None:
            figures[LIDAR_POINTS] = box.lidar_points, 0, 0
        if box.is_parked:
            figures[PARKED] = 1, 0, 0
        detections.append(_Detection(str(box.id), box.class_name, box.centre, figures, _bbox(box)))
    return _encode_detections(stamp_ns, frame_id, detections)


def encode_light_heads(stamp_ns: int, frame_id: str, heads: Iterable[LightHead]) -> bytes:
    detections = []
    for head in heads:
        name = f"{head.light_id}/{head.number}"
        figures = {} if head.stop_line_m is None else {GOVERNS_EGO: (head.stop_line_m, 0, 0)}
        detections.append(_Detection(name, head.state, head.centre, figures, _bbox(head)))
    return _encode_detections(stamp_ns, frame_id, detections)


def encode_boxes_2d(stamp_ns: int, frame_id: str, boxes: Iterable[Box2D]) -> bytes:
    nowhere, detections = Placement((0, 0, 0)), []
    for box in boxes:
        figures, bbox = {VISIBILITY: (box.visibility, 0, 0)}, (*box.centre_px, 0, *box.size_px)
        detections.append(_Detection(str(box.id), box.class_name, nowhere, figures, bbox))
    return _encode_detections(stamp_ns, frame_id, detections)


class _Detection(NamedTuple):
    """Holds a Detection2D or a Detection3D, which differ only in the numbers of their `bbox`."""

    id: str
    class_name: str
    pose: Placement
    figures: Mapping[str, Sequence[float]]
    bbox: Sequence[float]


def _bbox(box: Box3D | LightHead) -> Sequence[float]:
    return *box.centre.xyz, *box.centre.xyzw, *box.size_m


def _encode_detections(stamp_ns: int, frame_id: str, detections: Sequence[_Detection]) -> bytes:
    """Packs the bytes directly, because a detection has some twenty nested messages that are slow
    to create."""
    header = cdr.packed_header(stamp_ns, frame_id)
    body = bytearray(header + _COUNT.pack(len(detections)))
    for found in detections:
        results = [(found.class_name, (1, *found.pose.xyz, *found.pose.xyzw))]
        results += [(name, (0, *xyz, *_NO_TURN)) for name, xyz in found.figures.items()]
        body += header + _COUNT.pack(len(results))
        for name, numbers in results:
            body += cdr.packed_string(name)
            body += bytes(len(body) % 8) + _RESULT.pack(*numbers)
        body += struct.pack(f"<{len(found.bbox)}d", *found.bbox) + cdr.packed_string(found.id)
    return cdr.LITTLE_ENDIAN + body


def decode_boxes_3d(payload: Payload) -> list[Box3D]:
    boxes = []
    for found in payload.message().detections:
        figures = figures_of(found)
        boxes.append(
            Box3D(
                *_identity(found),
                *_centre_and_size(found.bbox),
                figures.get(VELOCITY, (0.0, 0.0, 0.0)),
                round(figures[LIDAR_POINTS][0]) if LIDAR_POINTS in figures else None,
                PARKED in figures,
            )
        )
    return boxes


def decode_light_heads(payload: Payload) -> list[LightHead]:
    heads = []
    for found in payload.message().detections:
        light, _, number = found.id.partition("/")
        if not (light.isdecimal() and number.isdecimal() and found.results):
            raise DecodeError(
                "a traffic light's detection lacks an id of the form LIGHT/HEAD, or its state"
            )
        state, governs = found.results[0].hypothesis.class_id, figures_of(found).get(GOVERNS_EGO)
        box = _centre_and_size(found.bbox)
        heads.append(
            LightHead(int(light), int(number), state, *box, governs[0] if governs else None)
        )
    return heads


def _centre_and_size(bbox: Any) -> tuple[Placement, Sequence[float]]:
    xyzw = (*_xyz(bbox.center.orientation), bbox.center.orientation.w)
    return Placement(_xyz(bbox.center.position), xyzw), _xyz(bbox.size)


def decode_boxes_2d(payload: Payload) -> list[Box2D]:
    return [
        Box2D(
            *_identity(found),
            (found.bbox.center.position.x, found.bbox.center.position.y),
            (found.bbox.size_x, found.bbox.size_y),
            figures_of(found).get(VISIBILITY, (1.0,))[0],
        )
        for found in payload.message().detections
    ]


def _identity(detection: Any) -> tuple[int, str]:
    if not detection.id.isdecimal() or not detection.results:
        raise DecodeError("a box lacks a numeric id or a class")
    return int(detection.id), detection.results[0].hypothesis.class_id


def figures_of(detection: Any) -> dict[str, tuple[float, ...]]:
    """Returns the extra values that a detection carries after its class, such as its velocity, by
    name."""
    return {r.hypothesis.class_id: _xyz(r.pose.pose.position) for r in detection.results[1:]}


def _xyz(vector: Any) -> tuple[float, float, float]:
    return vector.x, vector.y, vector.z
