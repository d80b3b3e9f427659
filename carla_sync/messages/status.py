"""Encodes vehicle status, diagnostics and synchronised frames as named values in a
DiagnosticArray."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from carla_sync.messages import cdr
from carla_sync.sync.synchroniser import MatchedFrame

OK, WARN = 0, 1


class Status(NamedTuple):
    """Holds the fields of one DiagnosticStatus."""

    name: str
    values: Mapping[str, object]
    level: int = OK
    message: str = ""


def encode_statuses(stamp_ns: int, frame_id: str, statuses: Iterable[Status]) -> bytes:
    entries = [
        cdr.make(
            "diagnostic_msgs/msg/DiagnosticStatus",
            level=status.level,
            name=status.name,
            message=status.message,
            hardware_id="carla_sync",
            values=[
                cdr.make("diagnostic_msgs/msg/KeyValue", key, str(value))
                for key, value in status.values.items()
            ],
        )
        for status in statuses
    ]
    return cdr.serialise(cdr.make(cdr.DIAGNOSTICS, cdr.header(stamp_ns, frame_id), entries))


def encode_frame(frame: MatchedFrame, reference: str) -> bytes:
    """Encodes one set of synchronised messages as a DiagnosticArray that lists each topic's stamp,
    with the reference topic first."""
    stamps_ns = {reference: frame.reference_stamp_ns, **frame.stamps_ns}
    level, verdict = (OK, "complete") if frame.complete else (WARN, "incomplete")
    return encode_statuses(
        frame.reference_stamp_ns, "", [Status("frame", stamps_ns, level, verdict)]
    )


def decode_frame(data: bytes) -> MatchedFrame:
    (status,) = cdr.deserialise(data, cdr.DIAGNOSTICS).status
    reference, *others = status.values
    stamps_ns = {pair.key: int(pair.value) for pair in others}
    return MatchedFrame(int(reference.value), status.level == OK, stamps_ns)
