"""Decompresses with a size limit, because a few hundred bytes can expand to gigabytes."""

import bz2
from collections.abc import Iterator

import lz4.frame
import zstandard

from carla_sync.errors import BadInputError

ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
# The size limit for one message or chunk, which is twice an image of 8,192 x 8,192 floats.
MAX_EXPANDED_BYTES = 512 << 20
_STEP_BYTES = 8 << 20
_HELD_UNMEASURED_BYTES = 64 << 20


def decompress(stored: bytes | memoryview, codec: bytes, stated_bytes: int | None) -> bytes:
    """Returns the decompressed data, or what remains of it if it is truncated. Raises ValueError if
    it is longer than `stated_bytes`."""
    pieces, size = [], 0
    step_bytes = _STEP_BYTES if stated_bytes is None else min(stated_bytes + 1, _STEP_BYTES)
    for piece in _pieces(stored, codec, step_bytes):
        size += len(piece)
        if stated_bytes is not None and size > stated_bytes:
            raise ValueError("the decompressed data is longer than its stated size")
        if size > MAX_EXPANDED_BYTES:
            raise BadInputError(
                "A compressed message or chunk expands past the limit of "
                f"{MAX_EXPANDED_BYTES >> 20} MiB; if it is real data, convert the bag to an "
                "uncompressed one with `ros2 bag convert` first, or with `rosbag decompress` for "
                "ROS 1."
            )
        if size <= _HELD_UNMEASURED_BYTES:
            pieces.append(piece)
    is_held = size <= _HELD_UNMEASURED_BYTES
    return b"".join(pieces if is_held else _pieces(stored, codec, step_bytes))


def is_compressed(data: bytes | memoryview, encoding: str) -> bool:
    """Says whether rosbag2 compressed this message on its own. No CDR message starts like a zstd
    frame."""
    return encoding == "cdr" and data[:4] == ZSTD_MAGIC


def expanded(data: bytes | memoryview, encoding: str) -> bytes | memoryview:
    """Returns a message without its per-message compression. A damaged one becomes empty, so that
    it fails to decode."""
    if not is_compressed(data, encoding):
        return data
    try:
        return decompress(data, b"zstd", None)
    except zstandard.ZstdError:
        return b""


def _pieces(stored: bytes | memoryview, codec: bytes, step_bytes: int) -> Iterator[bytes]:
    if codec == b"zstd":
        reader = zstandard.ZstdDecompressor().stream_reader(stored, read_across_frames=True)
        yield from iter(lambda: reader.read(step_bytes), b"")
        return
    stream = {b"lz4": lz4.frame.LZ4FrameDecompressor, b"bz2": bz2.BZ2Decompressor}[codec]()
    try:
        while not stream.eof and (piece := stream.decompress(stored, step_bytes)):
            yield piece
            stored = b""
    except OSError as error:  # how bz2 reports damage
        raise ValueError(error) from None
