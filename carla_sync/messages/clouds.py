"""Point clouds."""

from collections.abc import Mapping

import numpy as np

from carla_sync.geometry.transforms import Array
from carla_sync.messages import cdr

# sensor_msgs/PointField's numbers.
DATATYPES = {"i1": 1, "u1": 2, "i2": 3, "u2": 4, "i4": 5, "u4": 6, "f4": 7, "f8": 8}


def encode_cloud(stamp_ns: int, frame_id: str, xyz: Array, columns: Mapping[str, Array]) -> bytes:
    """An unorganised, packed cloud: float32 x, y and z, then each column in its own type."""
    named = {axis: xyz[:, i].astype("<f4", copy=False) for i, axis in enumerate("xyz")}
    named |= columns
    points = np.empty(len(xyz), [(name, column.dtype) for name, column in named.items()])
    fields, offset = [], 0
    for name, column in named.items():
        points[name] = column
        datatype = DATATYPES[column.dtype.str[1:]]
        fields.append(cdr.make("sensor_msgs/msg/PointField", name, offset, datatype, 1))
        offset += column.itemsize
    cloud = cdr.make(
        cdr.POINT_CLOUD,
        header=cdr.header(stamp_ns, frame_id),
        height=1,
        width=len(points),
        fields=fields,
        is_bigendian=False,
        point_step=points.itemsize,
        row_step=points.nbytes,
        data=cdr.NO_BYTES,
        is_dense=True,
    )
    return cdr.serialise_around(cloud, points, tail_bytes=1)
