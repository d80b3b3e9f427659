"""Shifts a message's stamp and the absolute times inside it, and changes no other byte."""

import struct
from contextlib import suppress
from typing import Any

import numpy as np

from carla_sync.errors import BadInputError, Option
from carla_sync.messages import cdr
from carla_sync.messages.cdr import DecodeError, Payload
from carla_sync.messages.clouds import stored_points
from carla_sync.messages.kinds import LIVOX, VELODYNE_SCAN
from carla_sync.messages.point_times import TIME_UNITS, UnusablePointTimes, point_times
from carla_sync.sync.clocks import SAME_CLOCK_NS

_SECOND_NS = 1_000_000_000
_LATEST_NS = 2**31 * _SECOND_NS
# After the four bytes that say how a message is encoded.
_STAMP_AT = 4


def shifted(data: bytes, type_name: str, offset_ns: int) -> bytes:
    """Adds an offset to the stamps of a CDR message or TFMessage. Zero stamps stay zero."""
    if type_name in (cdr.TF, VELODYNE_SCAN):
        message = cdr.deserialise(data, type_name)
        parts = message.transforms if type_name == cdr.TF else [message]
        for stamped in [*(part.header for part in parts), *getattr(message, "packets", ())]:
            stamped.stamp = cdr.header(_moved(cdr.stamp_ns_of(stamped), offset_ns), "").stamp
        return cdr.serialise(message)
    copy, stamp_ns = bytearray(data), cdr.peek_stamp_ns(data)
    if not stamp_ns:
        return data
    order = "<" if data[1] & 1 else ">"
    struct.pack_into(
        f"{order}iI", copy, _STAMP_AT, *divmod(_moved(stamp_ns, offset_ns), _SECOND_NS)
    )
    if type_name == cdr.POINT_CLOUD:
        with suppress(DecodeError, UnusablePointTimes):
            points = stored_points(Payload(type_name, "cdr", memoryview(copy)).message())
            _shift_point_times(points, stamp_ns, offset_ns)
    elif type_name in LIVOX:
        (frame_bytes,) = struct.unpack_from(f"{order}I", data, _STAMP_AT + 8)
        at = _STAMP_AT + -(-(12 + frame_bytes) // 8) * 8
        (base_ns,) = struct.unpack_from(f"{order}Q", data, at)
        if abs(base_ns - stamp_ns) < SAME_CLOCK_NS:
            struct.pack_into(f"{order}Q", copy, at, _moved(base_ns, offset_ns))
    return bytes(copy)


def _moved(stamp_ns: int, offset_ns: int) -> int:
    if stamp_ns and not 0 <= stamp_ns + offset_ns < _LATEST_NS:
        raise BadInputError(
            f"An offset of {offset_ns / 1e9:g} s takes the stamp {stamp_ns / 1e9:.3f} s outside "
            "the range of ROS timestamps; check its sign, or give the other sensors the opposite "
            "offset.",
            Option("offsets_ns"),
        )
    return stamp_ns and stamp_ns + offset_ns


def _shift_point_times(points: Any, stamp_ns: int, offset_ns: int) -> None:
    """Shifts absolute point times in place, except zeros, which mark rays with no return."""
    times = point_times(points.reshape(-1), stamp_ns)
    if times is None or not times.is_absolute:
        return
    values, *nanoseconds = (points[name] for name in times.fields)
    is_set = values != 0
    if nanoseconds:
        whole_ns = values[is_set].astype(np.int64) * _SECOND_NS + nanoseconds[0][is_set] + offset_ns
        values[is_set], nanoseconds[0][is_set] = divmod(whole_ns, _SECOND_NS)
        return
    unit_ns = round(TIME_UNITS[times.unit] * _SECOND_NS)
    if values.dtype.kind == "f":
        values[is_set] += offset_ns / unit_ns
    else:
        values[is_set] = values[is_set].astype(np.int64) + (offset_ns + unit_ns // 2) // unit_ns
