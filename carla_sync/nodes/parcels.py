"""A tick's messages for the sync node and the recorder, as one DDS message.

Whatever its size, a message wakes three threads and is acknowledged by DDS. For a tick's dozen
small ones that costs more than storing its images.
"""

import struct
from collections.abc import Iterable, Sequence

from carla_sync.messages.cdr import Message

PARCEL_TYPE = "std_msgs/msg/UInt8MultiArray"
# Little-endian CDR, and a layout with no dimensions. The length of `data` follows.
_START = b"\0\1\0\0" + bytes(8)
_HEAD = struct.Struct("<12sIq")
_STAMP_BYTES = 8
# The topic's place in the plan, the stamp and the length.
_ENTRY = struct.Struct("<IqI")


class ParcelFormat:
    def __init__(self, topics: Sequence[str]) -> None:
        self._topics = topics
        self._numbers = {topic: number for number, topic in enumerate(topics)}

    def pack(self, tick_ns: int, messages: Iterable[Message]) -> bytes:
        body = b"".join(
            _ENTRY.pack(self._numbers[topic], stamp_ns, len(data)) + data
            for topic, stamp_ns, data in messages
        )
        return _HEAD.pack(_START, _STAMP_BYTES + len(body), tick_ns) + body + bytes(-len(body) % 4)

    def unpack(self, parcel: bytes) -> tuple[int, list[Message]]:
        """The tick's stamp, and its messages in order."""
        _, length, tick_ns = _HEAD.unpack_from(parcel)
        at, end, messages = _HEAD.size, _HEAD.size - _STAMP_BYTES + length, []
        while at < end:
            number, stamp_ns, size = _ENTRY.unpack_from(parcel, at)
            at += _ENTRY.size + size
            messages.append(Message(self._topics[number], stamp_ns, parcel[at - size : at]))
        return tick_ns, messages
