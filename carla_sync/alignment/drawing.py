"""Points on images, coloured by depth, and a few such pictures of a bag for its health report."""

from typing import NamedTuple

import cv2
import numpy as np

from carla_sync.alignment.camera_poses import exposure_of, picture_of
from carla_sync.alignment.pairing import for_drawing
from carla_sync.bags.bag import Bag
from carla_sync.dataset.cameras.projection import ProjectionOptions, Projector
from carla_sync.dataset.catalogue import Role
from carla_sync.dataset.matching_options import Matching
from carla_sync.dataset.sources.bag_frames import BagFrames
from carla_sync.dataset.sources.frames import AlignedFrame
from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.geometry.camera_model import InView
from carla_sync.geometry.transforms import Array

_FAR_M = 60.0
_PALETTE = cv2.applyColorMap(np.arange(256, dtype=np.uint8), cv2.COLORMAP_TURBO).reshape(-1, 3)
_FEWEST_THUMBNAILS, _MOST_THUMBNAILS, _WIDEST_PX = 3, 6, 1280


class Thumbnail(NamedTuple):
    caption: str
    jpeg: bytes


def draw_points(canvas: Array, seen: InView) -> None:
    """Red is near and blue is 60 m or more. Near points cover far ones."""
    height, width = canvas.shape[:2]
    size = 1 if width < 500 else max(2, round(width / 600))
    far_first = np.argsort(-seen.depth_m)
    left, top = np.floor(seen.pixels[far_first] + 1 - size / 2).astype(int).T
    nearness = 255 * (1 - np.sqrt(np.minimum(seen.depth_m[far_first] / _FAR_M, 1)))
    down, right = np.divmod(np.arange(size * size), size)
    rows = (top[:, None] + down).clip(0, height - 1)
    columns = (left[:, None] + right).clip(0, width - 1)
    canvas[rows, columns] = _PALETTE[nearness.astype(np.uint8), None]


def thumbnails(bag: Bag, matching: Matching, options: ProjectionOptions) -> list[Thumbnail]:
    """The cameras take turns along the drive. Raises CarlaSyncError if none can be drawn."""
    frames = BagFrames(bag, for_drawing(matching, options.cameras))
    projector = Projector(frames, options)
    frames.use_only(projector.cameras)
    photos = [name for name, stream in projector.cameras.items() if stream.role is Role.COLOUR]
    cameras = photos or list(projector.cameras)
    count = min(max(len(cameras), _FEWEST_THUMBNAILS), _MOST_THUMBNAILS)
    indices = ((np.arange(count) + 0.5) * len(frames) / count).astype(int).tolist()
    chosen = dict.fromkeys((index, cameras[i % len(cameras)]) for i, index in enumerate(indices))
    found, problem = [], CarlaSyncError("The frames that were tried have no image.")
    for index, camera in chosen:
        try:
            if camera in (frame := frames[index]).captures:
                found.append(_thumbnail(projector, frame, camera))
        except BadInputError as error:
            problem = error
    if not found:
        raise problem
    return found


def _thumbnail(projector: Projector, frame: AlignedFrame, camera: str) -> Thumbnail:
    exposure, picture = exposure_of(projector, frame, camera), picture_of(projector, frame, camera)
    view = exposure.view()
    draw_points(picture, view.project(projector.sweep(frame)))
    scale = min(_WIDEST_PX / view.lens.width, 1)
    picture = cv2.resize(picture, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    caption = f"{frame.captures[camera].stream.topic}, frame {frame.name}"
    if exposure.velocity:
        caption += f", at {exposure.velocity.speed_m_s:.1f} m/s"
    if view.uncompensated:
        caption += f"; motion was not compensated, as {view.uncompensated}"
    jpeg = cv2.imencode(".jpg", picture, [cv2.IMWRITE_JPEG_QUALITY, 85])[1]
    return Thumbnail(caption, jpeg.tobytes())
