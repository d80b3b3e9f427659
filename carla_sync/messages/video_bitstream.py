"""Parses the headers of H.264 and H.265 packets, to find key frames and lost images.

A packet is a run of NAL units, each after the start code 00 00 01.
"""

import re
from typing import NamedTuple

_UNIT_START = re.compile(b"\0\0\1(?=..)", re.DOTALL)
_SEI_HEAD = re.compile(b"(\xff*[^\xff])(\xff*[^\xff])")
_H264_SLICE, _H264_IDR, _H264_SEI, _H264_SPS, _H264_PPS = 1, 5, 6, 7, 8
_HEVC_RANDOM_ACCESS, _HEVC_PARAMETER_SETS, _HEVC_SEI = range(16, 22), range(32, 35), 39
_RECOVERY_POINT = 6
_INTRA_SLICE = 2
# The profiles whose sequence parameter set also describes the chroma format.
_HIGH_PROFILES = (44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244)
_SLICE_HEADER_BYTES = 24


class Slice(NamedTuple):
    """Holds the first fields of an H.264 slice header."""

    is_idr: bool
    # Whether later images may be predicted from this one.
    is_reference: bool
    is_intra: bool
    # It counts the reference images since the last IDR image, and wraps at `frame_num_limit`.
    frame_num: int
    frame_num_limit: int


class Units:
    """Splits one packet into its NAL units. `codec` is `h264` or `hevc`."""

    def __init__(self, codec: str, data: bytes) -> None:
        self._is_h264 = codec == "h264"
        units = filter(None, _UNIT_START.split(data)[1:])
        self._units = [(u[0] & 31 if self._is_h264 else u[0] >> 1 & 63, u) for u in units]

    @property
    def parameter_sets(self) -> bytes:
        """Returns the packet's parameter sets, which describe the stream, or no bytes if it has
        none."""
        kinds = (_H264_SPS, _H264_PPS) if self._is_h264 else _HEVC_PARAMETER_SETS
        return b"".join(b"\0\0\1" + unit for kind, unit in self._units if kind in kinds)

    @property
    def is_only_description(self) -> bool:
        """Says whether the packet has NAL units, but none with image data."""
        first_other = _H264_SEI if self._is_h264 else _HEVC_PARAMETER_SETS[0]
        return bool(self._units) and all(kind >= first_other for kind, _ in self._units)

    @property
    def has_recovery_point(self) -> bool:
        """Says whether the packet has a recovery point, from which decoding can start without an
        IDR image."""
        sei, head_bytes = (_H264_SEI, 1) if self._is_h264 else (_HEVC_SEI, 2)
        return any(_has_recovery_point(unit[head_bytes:]) for k, unit in self._units if k == sei)

    @property
    def is_key(self) -> bool:
        """Says whether a decoder that has the parameter sets can start at this packet."""
        if self.has_recovery_point:
            return True
        if not self._is_h264:
            return any(kind in _HEVC_RANDOM_ACCESS for kind, _ in self._units)
        found = self.first_slice(0)
        return bool(found and (found.is_idr or (found.is_intra and self.parameter_sets)))

    def frame_num_bits(self) -> int | None:
        """Returns the width of `frame_num`, if the packet has an H.264 sequence parameter set."""
        found = (unit for kind, unit in self._units if kind == _H264_SPS and self._is_h264)
        if (unit := next(found, None)) is None:
            return None
        bits = _Bits(unit[1:])
        profile = bits.fixed(24) >> 16
        bits.variable()  # the set's id
        if profile in _HIGH_PROFILES:
            if is_444 := bits.variable() == 3:
                bits.fixed(1)
            bits.variable(), bits.variable(), bits.fixed(1)  # bit depths, and lossless mode
            for number in range(12 if is_444 else 8) if bits.fixed(1) else ():
                if bits.fixed(1):
                    _skip_scaling_list(bits, 16 if number < 6 else 64)
        return min(bits.variable() + 4, 16)

    def first_slice(self, frame_num_bits: int) -> Slice | None:
        """Returns the header of the first H.264 slice, or None for H.265 and for a packet with no
        image."""
        for kind, unit in self._units if self._is_h264 else ():
            if kind in (_H264_SLICE, _H264_IDR):
                bits = _Bits(unit[1:_SLICE_HEADER_BYTES])
                _first_block, slice_type, _parameter_set = (bits.variable() for _ in range(3))
                about = kind == _H264_IDR, bool(unit[0] & 0x60), slice_type % 5 == _INTRA_SLICE
                return Slice(*about, bits.fixed(frame_num_bits), 1 << frame_num_bits)
        return None


class _Bits:
    """Reads a NAL unit bit by bit. Reading past its end gives zeros."""

    def __init__(self, data: bytes) -> None:
        self._bits, self._at = "".join(f"{byte:08b}" for byte in _unescaped(data)), 0

    def fixed(self, count: int) -> int:
        self._at += count
        return int(self._bits[self._at - count : self._at] or "0", 2)

    def variable(self) -> int:
        """Reads an unsigned exponential Golomb code."""
        if (one_at := self._bits.find("1", self._at)) < 0:
            return 0
        return self.fixed(2 * (one_at - self._at) + 1) - 1


def _unescaped(data: bytes) -> bytes:
    return data.replace(b"\0\0\3", b"\0\0")


def _skip_scaling_list(bits: _Bits, size: int) -> None:
    scale = 8
    for _ in range(size):
        code = bits.variable()
        scale = (scale + ((code + 1) // 2 if code % 2 else -(code // 2))) % 256
        if not scale:
            return


def _has_recovery_point(messages: bytes) -> bool:
    """Says whether an SEI unit's messages include a recovery point. Each message's type and size
    are coded as bytes of 255 followed by one smaller byte."""
    data, at = _unescaped(messages), 0
    while found := _SEI_HEAD.match(data, at):
        if sum(found[1]) == _RECOVERY_POINT:
            return True
        at = found.end() + sum(found[2])
    return False
