"""Writes a source as an H.264 video that plays in a browser."""

from fractions import Fraction
from pathlib import Path

import cv2
import numpy as np

from carla_sync.dataset.sources.frames import AlignedFrames
from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.files.output import new_file_draft
from carla_sync.runtime import Progress, install_command
from carla_sync.viewing.pictures import Composer
from carla_sync.viewing.snapshots import Snapshots

_RATE_WITHOUT_STAMPS_HZ = 10
_SLOWEST_HZ, _FASTEST_HZ = 0.1, 240
# OpenCV converts colours by BT.601, and a player that is not told so assumes BT.709.
_ENCODER_OPTIONS = {"preset": "ultrafast", "crf": "25", "x264-params": "colormatrix=smpte170m"}


def write_video(source: Snapshots, path: Path, on_progress: Progress = lambda _: None) -> None:
    """Writes an MP4 file with one picture for each frame, at the frames' usual rate."""
    try:
        import av
    except ImportError:
        raise BadInputError(f"A video needs PyAV; run {install_command('video')}.") from None
    if "libx264" not in av.codecs_available:
        raise CarlaSyncError("This PyAV has no H.264 encoder; install PyAV's own wheel with pip.")
    composer = Composer(source)
    # With its index at the front, a browser can play the file while it is still loading. FFmpeg
    # would take a relative name with a colon for an address.
    with (
        new_file_draft(path) as draft,
        av.open(str(draft.absolute()), "w", "mp4", options={"movflags": "faststart"}) as file,
    ):
        stream = file.add_stream("libx264", _rate_hz(source.frames), dict(_ENCODER_OPTIONS))
        assert isinstance(stream, av.VideoStream)
        (stream.width, stream.height), stream.pix_fmt = composer.size_px, "yuv420p"
        for snapshot in source.read(on_progress):
            planes = cv2.cvtColor(composer.draw(snapshot), cv2.COLOR_BGR2YUV_I420)
            picture = av.VideoFrame.from_ndarray(np.asarray(planes, np.uint8), "yuv420p")
            picture.pts = snapshot.index
            file.mux(stream.encode(picture))
        file.mux(stream.encode())


def _rate_hz(frames: AlignedFrames) -> Fraction:
    some = (frames[index] for index in range(min(len(frames), 100)))
    stamps_ns = [frame.captures[frames.reference].stamp_ns or 0 for frame in some]
    step_ns = np.median(np.diff(stamps_ns)) if len(stamps_ns) > 1 else 0
    if step_ns <= 0:
        return Fraction(_RATE_WITHOUT_STAMPS_HZ)
    return Fraction(float(np.clip(1e9 / step_ns, _SLOWEST_HZ, _FASTEST_HZ))).limit_denominator(100)
