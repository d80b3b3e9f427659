"""Encodes boxes, traffic lights and road lines as a MarkerArray, for rviz2, Foxglove and
Lichtblick.

Each array starts by deleting all markers and then draws the whole scene, so nothing stale is left
after a seek or a lost message. No marker has a lifetime, so a paused scene stays.
"""

import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from carla_sync.geometry.transforms import Array
from carla_sync.messages import cdr
from carla_sync.messages.boxes import Box3D, LightHead
from carla_sync.messages.motion import Placement

# Red, green and blue, up to 255.
Colour = tuple[int, int, int]

_WHITE: Colour = (255, 255, 255)
_CAR: Colour = (255, 190, 40)
_BOXES: dict[str, Colour] = {
    "person": (255, 70, 90),
    **dict.fromkeys(("rider", "bicycle", "motorcycle"), (255, 120, 230)),
    **dict.fromkeys(("truck", "bus", "train"), (255, 130, 30)),
    # The states of a traffic light.
    "red": (255, 30, 30),
    "yellow": (255, 240, 0),
    "green": (40, 255, 90),
    "off": (120, 120, 120),
}
_LINES = {"lanes": (150, 150, 160), "crossings": (120, 200, 255), "stop_lines": _WHITE}
_BOX_ALPHA = 0.5
_LABEL_HEIGHT_M = 0.7
_LINE_WIDTH_M = 0.15

CUBE, _LINE_LIST, _TEXT = 1, 5, 9
_ADD, DELETE, _DELETE_ALL = 0, 2, 3
_IDENTITY = struct.Struct("<3i")
# The pose, the scale, the colour, no lifetime, no frame lock, and the number of points.
_APPEARANCE = struct.Struct("<10d4f12xI")
# No colours, texture or texture coordinates. An empty string is its length, 1, and a zero.
_NO_TEXTURE = struct.pack("<4xI4x8xI4xI4x4x4x", 1, 1, 1)
# No mesh resource, mesh file or embedded materials.
_NO_MESH = struct.pack("<I4xI4x4x4x", 1, 1)


class Marker(NamedTuple):
    """Holds the fields of a visualization_msgs Marker that we use."""

    namespace: str = ""
    id: int = 0
    type: int = 0
    pose: Placement = Placement((0, 0, 0))
    scale_m: Sequence[float] = (0, 0, 0)
    colour: Colour = _WHITE
    alpha: float = 1
    text: str = ""
    # N x 3.
    points_m: Array | None = None
    action: int = _ADD


def box_colour(class_name: str) -> Colour:
    return _BOXES.get(class_name, _CAR)


def box_markers(boxes: Iterable[Box3D]) -> Iterator[Marker]:
    """Yields a cube for each box, in its class's namespace, and a label with the class above it."""
    for box in boxes:
        name, colour, (x, y, z) = box.class_name, box_colour(box.class_name), box.centre.xyz
        above = Placement((x, y, z + box.size_m[2] / 2 + _LABEL_HEIGHT_M))
        yield Marker(name, box.id, CUBE, box.centre, box.size_m, colour, _BOX_ALPHA)
        yield Marker("labels", box.id, _TEXT, above, (0, 0, _LABEL_HEIGHT_M), colour, text=name)


def ego_marker(centre: Placement, size_m: Sequence[float]) -> Marker:
    return Marker("ego", 0, CUBE, centre, size_m, _WHITE, _BOX_ALPHA)


def light_markers(heads: Iterable[LightHead]) -> Iterator[Marker]:
    """Yields a cube marker for each signal head of a traffic light, in the colour that the light
    shows."""
    for number, head in enumerate(heads):
        colour = box_colour(head.state)
        yield Marker("traffic_lights", number, CUBE, head.centre, head.size_m, colour)


def line_markers(lines_m: Mapping[str, Sequence[Array]]) -> Iterator[Marker]:
    """Yields one marker for each of `lanes`, `crossings` and `stop_lines`, from its N x 3
    polylines."""
    for name, lines in lines_m.items():
        if lines:  # Lichtblick reports a marker with no points as an error
            ends_m = np.concatenate([line.repeat(2, axis=0)[1:-1] for line in lines])
            scale_m = (_LINE_WIDTH_M, 0, 0)
            yield Marker(name, 0, _LINE_LIST, scale_m=scale_m, colour=_LINES[name], points_m=ends_m)


def encode_markers(
    stamp_ns: int, frame_id: str, markers: Iterable[Marker], *, clears: bool = True
) -> bytes:
    """Encodes a MarkerArray, which first deletes all earlier markers if `clears` is set. It packs
    the bytes directly, because a Marker has a dozen nested messages that are slow to create."""
    every = [Marker(action=_DELETE_ALL), *markers] if clears else list(markers)
    header = cdr.packed_header(stamp_ns, frame_id)
    body = bytearray(struct.pack("<I", len(every)))
    for marker in every:
        (red, green, blue), points_m = marker.colour, marker.points_m
        body += header + cdr.packed_string(marker.namespace)
        body += _IDENTITY.pack(marker.id, marker.type, marker.action)
        body += bytes(len(body) % 8)
        body += _APPEARANCE.pack(
            *(*marker.pose.xyz, *marker.pose.xyzw, *marker.scale_m),
            *(red / 255, green / 255, blue / 255, marker.alpha),
            0 if points_m is None else len(points_m),
        )
        if points_m is not None:
            body += points_m.astype("<f8").tobytes()
        body += _NO_TEXTURE + cdr.packed_string(marker.text) + _NO_MESH
    return cdr.LITTLE_ENDIAN + body
