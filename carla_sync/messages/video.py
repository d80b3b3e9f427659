"""Decodes H.264 and H.265 camera topics, in which each image depends on the key frame before it."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

from carla_sync.messages import cdr
from carla_sync.messages.cdr import DecodeError, Payload
from carla_sync.messages.compressed_depth import MAX_PIXELS
from carla_sync.messages.images import encode_image
from carla_sync.messages.kinds import FFMPEG_PACKET, FOXGLOVE_VIDEO
from carla_sync.messages.video_bitstream import Slice, Units
from carla_sync.runtime import install_command

_CODECS = {"h264": re.compile("264|avc", re.I), "hevc": re.compile("265|hevc", re.I)}
# Both standards let a decoder hold back no more images than this.
_MOST_DELAY = 16
# The default of x264, which few cameras exceed.
_LONGEST_GOP = 250
# FFmpeg 8 is the first that marks an H.265 image which depends on a lost one.
_OLDEST_LIBAVCODEC = 62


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
    def tick(self) -> int:
        """Returns the packet's serial number, or its stamp if it has none. Either grows by a steady
        step from each image to the next."""
        return self.stamp_ns if self.serial is None else self.serial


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
    """Says whether a CompressedImage really holds H.264 or H.265 video, as some drivers send it."""
    with suppress(DecodeError):
        return payload.type == cdr.COMPRESSED_IMAGE and bool(_packet(payload).codec)
    return False


class VideoDecoder:
    """Decodes any image of one video topic, fastest in recorded order. Use it from one thread at a
    time.

    A decoder hides a lost or damaged packet by smearing the images that follow. So all images
    from such a packet to the next key frame are refused, and a new decoder starts there.
    """

    def __init__(self, read: Callable[[int], Payload], count: int) -> None:
        """Finds the first key frame among `count` messages. Raises DecodeError if no image can be
        decoded."""
        self._read, self._count = read, count
        first = _packet(read(0))
        if not first.codec:
            raise DecodeError(
                f"its codec {first.format!r} is not H.264 or H.265, so republish it as raw images "
                "with image_transport first"
            )
        self._codec, self._av = first.codec, _import_av(first.codec)
        # Some encoders send their parameter sets only once.
        self._parameter_sets = b""
        # The messages before this one cannot be decoded.
        self.first_key = count
        for number in range(count):
            units = self._units(number)
            self._parameter_sets += units.parameter_sets
            if units.is_key and self._parameter_sets:
                self.first_key = number
                break
        if self.first_key == count:
            raise DecodeError("it has no key frame, so record for longer than the encoder's GOP")
        self._broken: set[int] = set()
        self._frames: dict[int, Any] = {}
        self._restart(self.first_key)

    def image(self, number: int) -> Payload:
        """Returns a message as a raw image. Raises DecodeError."""
        if number < self.first_key:
            raise DecodeError("it comes before the first key frame")
        if number not in self._broken:
            self._find(number)
        if number not in self._frames or number in self._broken:
            raise DecodeError(
                "its video data, or a packet since the last key frame, is damaged or lost"
            )
        packet = _packet(self._read(number))
        # A frame's own converter has threads too, and would live as long as the frame.
        converter = self._av.video.reformatter.VideoReformatter()
        pixels = converter.reformat(self._frames[number], format="bgr24").to_ndarray()
        data = encode_image(packet.stamp_ns, packet.frame_id, pixels, "bgr8")
        return Payload(cdr.IMAGE, "cdr", data)

    def _find(self, number: int) -> None:
        """Decodes the image with this index into the cache. It restarts at the key frame before
        that image, unless decoding can simply continue from the last packet."""
        if number not in self._frames:
            is_ahead = number >= max(self._start, self._next - 2 * _MOST_DELAY)
            earlier = range(number, self._next if is_ahead else self.first_key - 1, -1)
            if (key := self._first_key_among(earlier)) is not None:
                self._frames = {}
                self._restart(key)
        self._decode_through(number)
        if number in self._frames or number in self._broken:
            return
        # In an open GOP, or with intra refresh, an image also needs the key frame before its own.
        own_key = self._first_key_among(range(number, self.first_key, -1))
        if own_key == self._start:
            self._frames = {}
            self._restart(
                self._first_key_among(range(own_key - 1, self.first_key, -1)) or self.first_key
            )
            self._decode_through(number)

    def _decode_through(self, number: int) -> None:
        """Feeds packets until image `number` and all earlier ones have come out. Images come out in
        a different order than their packets go in, and a damaged one corrupts all that follow."""
        while self._next <= min(number + _MOST_DELAY, self._count) and (
            self._next <= number or any(waiting <= number for waiting in self._waiting)
        ):
            self._feed()

    def _units(self, number: int) -> Units:
        with suppress(DecodeError):
            if number < self._count:
                return Units(self._codec, _packet(self._read(number)).data)
        return Units(self._codec, b"")

    def _first_key_among(self, numbers: Iterable[int]) -> int | None:
        return next((number for number in numbers if self._units(number).is_key), None)

    def _restart(self, key: int) -> None:
        self._context: Any = self._av.CodecContext.create(self._codec, "r")
        self._context.options = {"max_pixels": str(MAX_PIXELS)}
        if self._codec == "hevc" and not self._units(key).has_recovery_point:
            # Withholding the images that lack a reference would hold up good ones before them.
            self._context.options["flags"] = "+output_corrupt"
        # A forked DataLoader worker would wait for ever on threads that only its parent has.
        self._context.thread_count = 1
        self._start = self._next = key
        # The packets that went in, and whose images have not come out.
        self._waiting: set[int] = set()
        self._unsent = self._parameter_sets
        self._frame_num_bits = Units(self._codec, self._unsent).frame_num_bits() or 0
        self._last_reference: Slice | None = None
        self._last_tick, self._last_key = 0, key

    def _feed(self) -> None:
        """Decodes the next packet. Past the last one, it brings out the images held back."""
        number, self._next = self._next, self._next + 1
        damaged = []
        try:
            if number == self._count:
                damaged += self._decode(None)
            elif (packet := self._checked_packet(number)) is not None:
                damaged += self._decode(packet)
        except (DecodeError, self._av.FFmpegError):
            damaged.append(number)
        if damaged:
            with suppress(self._av.FFmpegError):
                damaged += self._decode(None)
            first = min(damaged)
            # A key frame needs nothing that was lost before it, unless decoding began with it.
            key = self._first_key_among(range(max(first, self._start + 1), self._count))
            self._broken.update(range(first, self._count if key is None else key))
            self._frames = {n: frame for n, frame in self._frames.items() if n < first}
            self._restart(self._count + 1 if key is None else key)
        else:
            kept = range(number - 2 * _MOST_DELAY, number + 1)
            self._frames = {n: frame for n, frame in self._frames.items() if n in kept}
            self._waiting = {n for n in self._waiting if n > number - _MOST_DELAY}

    def _decode(self, packet: Any) -> list[int]:
        """Decodes a packet and keeps the images that come out. Returns the numbers of the damaged
        ones that corrupt later images."""
        frames = {frame.pts: frame for frame in self._context.decode(packet)}
        self._frames |= frames
        self._waiting -= frames.keys()
        damaged = [number for number, frame in frames.items() if frame.is_corrupt]
        if self._codec == "h264":
            return damaged
        # In H.265, FFmpeg itself marks every image that depends on a missing one.
        self._broken.update(damaged)
        return []

    def _checked_packet(self, number: int) -> Any:
        """Returns a message as a PyAV packet, or None if it only describes the stream and so goes
        in with the next. Raises DecodeError if a packet that it depends on is missing."""
        packet = _packet(self._read(number))
        units = Units(self._codec, packet.data)
        self._frame_num_bits = units.frame_num_bits() or self._frame_num_bits
        if units.is_only_description:
            self._unsent += packet.data
            return None
        if found := units.first_slice(self._frame_num_bits):
            if self._follows_a_loss(number, found, packet.tick):
                raise DecodeError("a packet before it is lost")
            if found.is_reference:
                self._last_reference = found
            self._last_tick = max(packet.tick, self._last_tick)
            self._last_key = number if units.is_key else self._last_key
        fed, self._unsent = self._av.Packet(self._unsent + packet.data), b""
        fed.pts = number
        self._waiting.add(number)
        return fed

    def _follows_a_loss(self, number: int, found: Slice, tick: int) -> bool:
        """Says whether an H.264 image was lost just before this one. FFmpeg does not report that,
        but it leaves a gap in `frame_num`."""
        if found.is_idr or self._last_reference is None:
            return False
        advance = (found.frame_num - self._last_reference.frame_num) % found.frame_num_limit
        if advance > 1:
            return True
        # A gap in the stamps is no proof, because a camera may skip images before the encoder.
        # It counts only if it is just as long as a loss that leaves no gap in `frame_num`.
        if self._context.has_b_frames or not self._tick_step:
            return False
        missing = round((tick - self._last_tick) / self._tick_step) - 1
        if missing > 0 and (missing + 1) % found.frame_num_limit == advance:
            return True
        if not missing >= found.frame_num > 0:
            return False
        # The count may have begun again at a lost key frame, if the other GOPs are this long too.
        gop = number - self._last_key + missing - found.frame_num
        keys = self._last_key - gop, number - found.frame_num + gop
        recorded = [key for key in keys if self.first_key <= key < self._count]
        return self._first_key_among(recorded) is not None if recorded else gop <= _LONGEST_GOP

    @cached_property
    def _tick_step(self) -> float:
        ticks = set()
        for number in range(self._count)[: 2 * _MOST_DELAY]:
            with suppress(DecodeError):
                ticks.add(_packet(self._read(number)).tick)
        return median([later - tick for tick, later in pairwise(sorted(ticks))] or [0])


def _import_av(codec: str) -> Any:
    try:
        import av
    except ImportError:
        raise DecodeError(f"it is video, so run {install_command('video')} first") from None
    if codec == "hevc" and av.library_versions["libavcodec"][0] < _OLDEST_LIBAVCODEC:
        raise DecodeError(
            f"PyAV {av.__version__} cannot detect corrupt H.265 images, so run "
            f"{install_command('video')} first"
        )
    return av
