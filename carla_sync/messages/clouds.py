"""Encodes PointCloud2 messages, and decodes those, Livox clouds and Velodyne packets."""

import math
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from carla_sync.geometry.transforms import Array
from carla_sync.messages import cdr
from carla_sync.messages.cdr import DecodeError, Payload, frame_name
from carla_sync.messages.kinds import LIVOX, VELODYNE_SCAN
from carla_sync.runtime import install_command

_POINT_FIELD = "sensor_msgs/msg/PointField"
DATATYPES = {"i1": 1, "u1": 2, "i2": 3, "u2": 4, "i4": 5, "u4": 6, "f4": 7, "f8": 8}


def encode_cloud(stamp_ns: int, frame_id: str, xyz: Array, columns: Mapping[str, Array]) -> bytes:
    """Encodes an unorganised, packed cloud with float32 x, y and z, followed by each column in its
    own type."""
    named = {axis: xyz[:, i].astype("<f4", copy=False) for i, axis in enumerate("xyz")}
    named |= columns
    points = np.empty(len(xyz), [(name, column.dtype) for name, column in named.items()])
    for name, column in named.items():
        points[name] = column
    return encode_grid(stamp_ns, frame_id, points[None], is_dense=True)


def encode_points(stamp_ns: int, frame_id: str, points: Array) -> bytes:
    """Encodes a structured array, H x W if it is organised, as a packed cloud. Field types that ROS
    lacks become float64."""
    layout = [
        (name, f"<{code if (code := field.base.str[1:]) in DATATYPES else 'f8'}", field.shape)
        for name in points.dtype.names or ()
        for field in [points.dtype[name]]
    ]
    is_dense = all(np.isfinite(points[axis]).all() for axis in "xyz")
    return encode_grid(stamp_ns, frame_id, np.atleast_2d(points.astype(layout)), is_dense=is_dense)


def encode_grid(stamp_ns: int, frame_id: str, grid: Array, *, is_dense: bool) -> bytes:
    """Encodes an H x W structured array with exactly its own layout, gaps included."""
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


_FORMATS = {number: code for code, number in DATATYPES.items()} | {9: "i8", 10: "u8", 11: "u1"}


class Cloud(NamedTuple):
    """Holds a decoded point cloud as a structured array."""

    frame_id: str
    # Every field, packed and little-endian. Height x width if organised, else one dimension.
    points: Array
    # The driver's claim that no point is invalid.
    is_dense: bool


def decode_cloud(payload: Payload) -> Cloud:
    if payload.type in LIVOX:
        return _decode_livox(payload)
    if payload.type == VELODYNE_SCAN:
        return _decode_velodyne(payload)
    cloud = payload.message()
    points = stored_points(cloud)
    points = _packed(points if cloud.height > 1 else points.reshape(-1))
    return Cloud(frame_name(cloud.header.frame_id), points, bool(cloud.is_dense))


def stored_points(cloud: Any) -> Array:
    """Returns a PointCloud2's points as a height x width view of its own bytes."""
    height, width, step = cloud.height, cloud.width, cloud.point_step
    layout = _layout(cloud)
    # Drivers often leave row_step at zero, or stale after filtering.
    padded = height > 1 and width * step < cloud.row_step <= len(cloud.data) // height
    row_step = cloud.row_step if padded else width * step
    if height * row_step > len(cloud.data):
        raise DecodeError(
            f"{width} x {height} points of {step} bytes do not fit in its {len(cloud.data):,} bytes"
        )
    return np.ndarray((height, width), layout, cloud.data, strides=(row_step, step))


def _layout(cloud: Any) -> "np.dtype[Any]":
    order = ">" if cloud.is_bigendian else "<"
    fields: dict[str, tuple[Any, int]] = {}
    for field in cloud.fields:
        if field.name in ("", "_"):  # PCL's padding
            continue
        if field.datatype not in _FORMATS:
            raise DecodeError(f"field {field.name!r} has the unknown datatype {field.datatype}")
        number = np.dtype(order + _FORMATS[field.datatype])
        if field.offset + number.itemsize * max(field.count, 1) > cloud.point_step:
            raise DecodeError(
                f"field {field.name!r} at byte {field.offset} does not fit in a point of "
                f"{cloud.point_step} bytes"
            )
        name = field.name
        while name in fields:
            name += "_"
        fields[name] = (number, (field.count,)) if field.count > 1 else number, field.offset
    if not fields or cloud.point_step > 1 << 20:
        raise DecodeError(f"it declares {len(fields)} fields in {cloud.point_step} bytes per point")
    formats, offsets = zip(*fields.values(), strict=True)
    return np.dtype(
        {
            "names": list(fields),
            "formats": formats,
            "offsets": offsets,
            "itemsize": cloud.point_step,
        }
    )


def _packed(points: Array) -> Array:
    names = points.dtype.names or ()
    packed = np.dtype([(name, points.dtype[name].newbyteorder("<")) for name in names])
    return points.astype(packed, order="C", copy=False)


def _decode_livox(payload: Payload) -> Cloud:
    """Decodes a Livox CustomMsg directly, because a general deserialiser builds a Python object for
    each point."""
    data, is_cdr = payload.data, payload.encoding == "cdr"
    try:
        order = ">" if is_cdr and not data[1] & 1 else "<"
        (length,) = struct.unpack_from(f"{order}I", data, 12)
        frame_id = bytes(data[16 : 16 + length]).rstrip(b"\0").decode(errors="replace")
        at = 16 + length
        at += -(at - 4) % 8 if is_cdr else 0
        # The time base, the point count, the LiDAR's id and three spare bytes come first.
        (count,) = struct.unpack_from(f"{order}I", data, at + 16)
        at += 20
        # One old definition has no tag, which shows only where points are not padded.
        has_tag = is_cdr or not count or len(data) - at != 18 * count
        layout = np.dtype(
            [("offset_time", f"{order}u4"), *((axis, f"{order}f4") for axis in "xyz")]
            + [(name, "u1") for name in ("reflectivity", "tag", "line") if has_tag or name != "tag"]
        )
        step = 20 if is_cdr else layout.itemsize
        points: Array = np.ndarray(count, layout, data, at, (step,))
    except (struct.error, IndexError, TypeError, ValueError):
        raise DecodeError(f"its {len(data):,} bytes are not a {payload.type}") from None
    names = ["x", "y", "z", *(n for n in layout.names or () if n not in ("x", "y", "z"))]
    return Cloud(frame_name(frame_id), _packed(points[names]), True)


def _decode_velodyne(payload: Payload) -> Cloud:
    """Decodes a VelodyneScan, whose packets identify the model. The `time` field counts from the
    header stamp, as in the driver's own clouds."""
    try:
        import velodyne_decoder as velodyne
    except ImportError:
        raise DecodeError(f"run {install_command('velodyne')} to decode them") from None
    scan = payload.message()
    stamp_ns, packets = cdr.stamp_ns_of(scan.header), velodyne.PacketVector()
    for packet in scan.packets:
        packets.append(velodyne.VelodynePacket(cdr.stamp_ns_of(packet) / 1e9, packet.data.tolist()))
    if not packets:
        raise DecodeError("it has no packets")
    try:
        origin, points = velodyne.ScanDecoder(velodyne.Config()).decode(packets, True)
    except (RuntimeError, ValueError, IndexError) as error:
        raise DecodeError(f"velodyne-decoder cannot read them ({error})") from None
    points = _packed(points)
    points["time"] += origin.host - stamp_ns / 1e9
    return Cloud(frame_name(scan.header.frame_id), points, True)
