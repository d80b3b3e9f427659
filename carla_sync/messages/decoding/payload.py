"""A message as it was stored."""

from typing import Any, NamedTuple

from carla_sync.messages import cdr


class DecodeError(Exception):
    """Why one message cannot be used, as a clause to follow the topic's name."""


class Payload(NamedTuple):
    type: str
    # `cdr` or `ros1`.
    encoding: str
    data: bytes | memoryview

    def message(self) -> Any:
        """With ROS 2's field names. Our own definitions are used, as a bag may carry none."""
        try:
            if self.encoding == "ros1":
                return cdr.deserialise(cdr.typestore().ros1_to_cdr(self.data, self.type), self.type)
            return cdr.deserialise(self.data, self.type)
        except cdr.MALFORMED:
            raise DecodeError(f"its {len(self.data):,} bytes are not a {self.type}") from None


def frame_name(frame_id: str) -> str:
    """tf ignores the leading slash that ROS 1 allowed."""
    return frame_id.removeprefix("/")
