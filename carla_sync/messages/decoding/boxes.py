"""Ground-truth boxes, as `messages.boxes` encodes them."""

from typing import Any

from carla_sync.messages.boxes import LIDAR_POINTS, VELOCITY, VISIBILITY, Box2D, Box3D
from carla_sync.messages.decoding.payload import DecodeError, Payload
from carla_sync.messages.motion import Placement


def decode_boxes_3d(payload: Payload) -> list[Box3D]:
    boxes = []
    for found in payload.message().detections:
        figures, centre = _figures(found), found.bbox.center
        xyzw = (*_xyz(centre.orientation), centre.orientation.w)
        boxes.append(
            Box3D(
                *_identity(found),
                Placement(_xyz(centre.position), xyzw),
                _xyz(found.bbox.size),
                figures.get(VELOCITY, (0.0, 0.0, 0.0)),
                round(figures[LIDAR_POINTS][0]) if LIDAR_POINTS in figures else None,
            )
        )
    return boxes


def decode_boxes_2d(payload: Payload) -> list[Box2D]:
    return [
        Box2D(
            *_identity(found),
            (found.bbox.center.position.x, found.bbox.center.position.y),
            (found.bbox.size_x, found.bbox.size_y),
            _figures(found).get(VISIBILITY, (1.0,))[0],
        )
        for found in payload.message().detections
    ]


def _identity(detection: Any) -> tuple[int, str]:
    if not detection.id.isdecimal() or not detection.results:
        raise DecodeError("a box lacks its number or its class")
    return int(detection.id), detection.results[0].hypothesis.class_id


def _figures(detection: Any) -> dict[str, tuple[float, ...]]:
    return {r.hypothesis.class_id: _xyz(r.pose.pose.position) for r in detection.results[1:]}


def _xyz(vector: Any) -> tuple[float, float, float]:
    return vector.x, vector.y, vector.z
