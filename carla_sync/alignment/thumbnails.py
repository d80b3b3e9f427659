"""A few overlays for the health report."""

from contextlib import suppress
from typing import NamedTuple

import cv2
import numpy as np

from carla_sync.alignment.drawing import draw_points
from carla_sync.alignment.shots import load_shot
from carla_sync.bags.bag import Bag
from carla_sync.dataset.bag_frames import BagFrames
from carla_sync.dataset.frames import AlignedFrame
from carla_sync.dataset.images import holds_photos
from carla_sync.dataset.projection import Projector
from carla_sync.dataset.selection import Matching
from carla_sync.errors import CarlaSyncError
from carla_sync.geometry.trajectories import NoPose

_FEWEST, _MOST = 3, 6
_WIDEST_PX = 1280


class Glimpse(NamedTuple):
    caption: str
    jpeg: bytes


def glimpses(bag: Bag) -> tuple[list[Glimpse], str]:
    """The cameras take turns along the drive. With none, the text says why."""
    try:
        frames = BagFrames(bag, Matching())
        projector = Projector(frames)
    except CarlaSyncError as error:
        return [], str(error)
    cameras = [n for n, s in projector.cameras.items() if holds_photos(s)] or [*projector.cameras]
    count = min(max(len(cameras), _FEWEST), _MOST)
    indices = ((np.arange(count) + 0.5) * len(frames) / count).astype(int).tolist()
    chosen = dict.fromkeys((index, cameras[i % len(cameras)]) for i, index in enumerate(indices))
    found, problem = [], "The frames that were tried have no image."
    for index, camera in chosen:
        try:
            with suppress(NoPose):
                if camera in (frame := frames[index]).captures:
                    found.append(_glimpse(projector, frame, camera))
        except CarlaSyncError as error:
            problem = str(error)
    return found, "" if found else problem


def _glimpse(projector: Projector, frame: AlignedFrame, camera: str) -> Glimpse:
    shot = load_shot(projector, frame, camera)
    draw_points(shot.picture, shot.view.project(projector.sweep(frame)))
    scale = min(_WIDEST_PX / shot.view.lens.width, 1)
    picture = cv2.resize(shot.picture, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    caption = f"{frame.captures[camera].stream.topic}, frame {frame.name}"
    if shot.rates:
        caption += f", at {shot.rates.speed_m_s:.1f} m/s"
    if shot.view.uncompensated:
        caption += f"; motion was not compensated, as {shot.view.uncompensated}"
    return Glimpse(
        caption, cv2.imencode(".jpg", picture, [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes()
    )
