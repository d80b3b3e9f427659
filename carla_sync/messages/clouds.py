"""Point clouds."""

import math
from collections.abc import Mapping

import numpy as np

from carla_sync.geometry.transforms import Array
from carla_sync.messages import cdr

_POINT_FIELD = "sensor_msgs/msg/PointField"
DATATYPES = {"i1": 1, "u1": 2, "i2": 3, "u2": 4, "i4": 5, "u4": 6, "f4": 7, "f8": 8}


def encode_cloud(stamp_ns: int, frame_id: str, xyz: Array, columns: Mapping[str, Array]) -> bytes:
    """An unorganised, packed cloud: float32 x, y and z, then each column in its own type."""
    named = {axis: xyz[:, i].astype("<f4", copy=False) for i, axis in enumerate("xyz")}
    named |= columns
    points = np.empty(len(xyz), [(name, column.dtype) for name, column in named.items()])
    for name, column in named.items():
        points[name] = column
    return _encode(stamp_ns, frame_id, points[None], is_dense=True)


def encode_points(stamp_ns: int, frame_id: str, points: Array) -> bytes:
    """A structured array, H x W if organised. Types that ROS lacks become float64."""
    layout = [
        (name, f"<{code if (code := field.base.str[1:]) in DATATYPES else 'f8'}", field.shape)
        for name in points.dtype.names or ()
        for field in [points.dtype[name]]
    ]
    is_dense = all(np.isfinite(points[axis]).all() for axis in "xyz")
    return _encode(stamp_ns, frame_id, np.atleast_2d(points.astype(layout)), is_dense=is_dense)


def _encode(stamp_ns: int, frame_id: str, grid: Array, *, is_dense: bool) -> bytes:
    fields = [
        cdr.make(_POINT_FIELD, name, offset, DATATYPES[field.base.str[1:]], math.prod(field.shape))
        for name, (field, offset, *_) in (grid.dtype.fields or {}).items()
    ]
    height, width = grid.shape
    cloud = cdr.make(
        cdr.POINT_CLOUD,
        header=cdr.header(stamp_ns, frame_id),
        height=height,
        width=width,
        fields=fields,
        is_bigendian=False,
        point_step=grid.itemsize,
        row_step=width * grid.itemsize,
        data=cdr.NO_BYTES,
        is_dense=is_dense,
    )
    return cdr.serialise_around(cloud, grid, tail_bytes=1)
