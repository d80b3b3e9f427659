"""H.264 and H.265 cameras, whose images decode only from the key frame before them."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from carla_sync.messages import cdr
from carla_sync.messages.cdr import DecodeError, Payload
from carla_sync.messages.compressed_depth import MAX_PIXELS
from carla_sync.messages.images import encode_image
from carla_sync.messages.kinds import FFMPEG_PACKET, FOXGLOVE_VIDEO

_CODECS = {"h264": re.compile("264|avc", re.I), "hevc": re.compile("265|hevc", re.I)}
# Both standards let a decoder hold back no more images than this.
_MOST_DELAY = 16
_UNIT_START = re.compile(b"\0\0\1(.)", re.DOTALL)


class _Packet(NamedTuple):
    stamp_ns: int
    frame_id: str
    format: str
    data: bytes
    # ffmpeg_image_transport numbers its packets.
    serial: int | None = None

    @property
    def codec(self) -> str | None:
        return next((name for name, words in _CODECS.items() if words.search(self.format)), None)

    @property
    def is_key(self) -> bool:
        """Whether it has a parameter set or an image that depends on no other."""
        firsts = (found[1][0] for found in _UNIT_START.finditer(self.data))
        if self.codec == "h264":
            return any(first & 31 in (5, 7) for first in firsts)
        return any(first >> 1 & 63 in (*range(16, 22), 33) for first in firsts)


def _packet(payload: Payload) -> _Packet:
    message = payload.message()
    data = message.data.tobytes()
    if payload.type == FOXGLOVE_VIDEO:
        stamp_ns = message.timestamp.sec * 1_000_000_000 + message.timestamp.nanosec
        return _Packet(stamp_ns, message.frame_id, message.format, data)
    header = cdr.stamp_ns_of(message.header), message.header.frame_id
    if payload.type == FFMPEG_PACKET:
        return _Packet(*header, message.encoding, data, message.pts)
    return _Packet(*header, message.format, data)


def is_video(payload: Payload) -> bool:
    """Some drivers send video as a CompressedImage."""
    with suppress(DecodeError):
        return payload.type == cdr.COMPRESSED_IMAGE and bool(_packet(payload).codec)
    return False


class VideoDecoder:
    """Any image of one topic, fastest in recorded order. Use it from one thread at a time."""

    def __init__(self, read: Callable[[int], Payload], count: int) -> None:
        """Raises DecodeError if the topic has no image that could be decoded."""
        self._read, self._count = read, count
        first = _packet(read(0))
        if not first.codec:
            raise DecodeError(
                f"its codec {first.format!r} is not H.264 or H.265, so republish it as raw images "
                "with image_transport first"
            )
        self._codec = first.codec
        # The messages before this one cannot be decoded.
        self.first_key = next(filter(self._is_key, range(count)), count)
        if self.first_key == count:
            raise DecodeError("it has no key frame, so record for longer than the encoder's GOP")
        self._restart(self.first_key)

    def image(self, number: int) -> Payload:
        """As a raw image. Raises DecodeError."""
        if number < self.first_key:
            raise DecodeError("it comes before the first key frame")
        is_ahead = number >= max(self._start, self._next - 2 * _MOST_DELAY)
        earlier = range(number, self._next if is_ahead else self.first_key - 1, -1)
        if (key := next(filter(self._is_key, earlier), None)) is not None:
            self._restart(key)
        while number not in self._frames and self._next <= min(number + _MOST_DELAY, self._count):
            self._feed()
        if number not in self._frames or number in self._broken:
            raise DecodeError("its video data, or a packet since the last key frame, is damaged")
        packet = _packet(self._read(number))
        # A frame's own converter has threads too, and would live as long as the frame.
        converter = self._av.video.reformatter.VideoReformatter()
        pixels = converter.reformat(self._frames[number], format="bgr24").to_ndarray()
        data = encode_image(packet.stamp_ns, packet.frame_id, pixels, "bgr8")
        return Payload(cdr.IMAGE, "cdr", data)

    def _is_key(self, number: int) -> bool:
        with suppress(DecodeError):
            return _packet(self._read(number)).is_key
        return False

    def _restart(self, key: int) -> None:
        try:
            import av
        except ImportError:
            raise DecodeError("it is video, so run `pip install carla_sync[video]` first") from None
        self._av = av
        self._context: Any = av.CodecContext.create(self._codec, "r")
        # A forked DataLoader worker would wait for ever on threads that only its parent has.
        self._context.thread_count = 1
        self._context.options = {"max_pixels": str(MAX_PIXELS)}
        self._frames: dict[int, Any] = {}
        self._broken: set[int] = set()
        self._serials: list[int] = []
        self._start = self._next = self.first_key
        if key != self.first_key:  # some encoders send their parameter sets only once
            self._feed()
            self._start = self._next = key

    def _feed(self) -> None:
        """Past the last packet, this brings out the images that were held back."""
        number, self._next = self._next, self._next + 1
        try:
            data = None
            if number < self._count:
                packet = _packet(self._read(number))
                if self._follows_a_loss(number, packet):
                    self._broken.add(number)
                data = self._av.Packet(packet.data)
                data.pts = number
            self._frames |= {frame.pts: frame for frame in self._context.decode(data)}
        except (DecodeError, self._av.FFmpegError):
            self._broken.add(number)
        oldest = self._next - 2 * _MOST_DELAY
        self._frames = {n: frame for n, frame in self._frames.items() if n >= oldest}

    def _follows_a_loss(self, number: int, packet: _Packet) -> bool:
        """A decoder hides a lost packet by smearing the images up to the next key frame."""
        if packet.is_key:
            self._serials = [] if packet.serial is None else [packet.serial]
            return False
        is_gap = False
        if packet.serial is not None and not self._context.has_b_frames:
            serials = self._serials = [*self._serials[-2:], packet.serial]
            is_gap = len(serials) == 3 and serials[1] - serials[0] == 1 < serials[2] - serials[1]
        return is_gap or number - 1 in self._broken
