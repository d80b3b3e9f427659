"""Draws LiDAR points on images, for overlays, videos and reports."""

import cv2
import numpy as np

from carla_sync.dataset.cameras.occlusion import hidden_from
from carla_sync.dataset.cameras.projection import View
from carla_sync.dataset.lidars.sweeps import Sweep
from carla_sync.dataset.sources.frames import AlignedFrames
from carla_sync.geometry.camera_model import InView
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array, take_points, transform_points

_FAR_M = 60.0
_PALETTE = cv2.applyColorMap(np.arange(256, dtype=np.uint8), cv2.COLORMAP_TURBO).reshape(-1, 3)
# A surface just outside the image can hide points just inside it.
_MARGIN_SHARE = 0.05
_LEGEND_TICKS_M = (0, 5, 15, 30, 60)
_NARROWEST_WITH_LEGEND_PX = 400
_FONT = cv2.FONT_HERSHEY_SIMPLEX


def surroundings(frames: AlignedFrames, lidar_frame: str, sweep: Sweep) -> Array:
    """Returns a sweep's N x 3 points. If the recording has the vehicle's bounding box, the points
    that hit the vehicle itself are left out."""
    if not (box := frames.ego_box):
        return sweep.xyz
    tree, xyz = frames.transform_buffer(lidar_frame), sweep.xyz
    try:
        ego_from_lidar = tree.mount(tree.ego, lidar_frame, sweep.time_ns or 0)
    except NoPose:
        return xyz
    near = np.flatnonzero((abs(xyz.T) <= box.reach_m(ego_from_lidar[:3, 3])).all(axis=0))
    own = near[box.holds(transform_points(ego_from_lidar, take_points(xyz, near)))]
    return take_points(xyz, np.delete(np.arange(len(xyz)), own))


def visible_points(view: View, xyz: Array) -> InView:
    """Projects N x 3 points in the LiDAR's frame, and leaves out those that the camera cannot see
    because something nearer hides them. Hidden points would be drawn on the nearer object, and make
    the calibration look wrong."""
    lens, pose, _ = view
    around = lens.in_view(transform_points(pose, xyz), _MARGIN_SHARE * lens.width)
    is_hidden = hidden_from(pose, take_points(xyz, around.indices))
    shown = np.flatnonzero(lens.holds(around.pixels) & ~is_hidden)
    return InView(*(column.take(shown, axis=0) for column in around))


def depth_colours(depth_m: Array) -> Array:
    """Gives a BGR colour for each depth: red is near, and blue is 60 m or more."""
    nearness = 255 * (1 - np.sqrt(np.minimum(depth_m / _FAR_M, 1)))
    return _PALETTE[nearness.astype(np.uint8)]


def draw_points(canvas: Array, seen: InView) -> None:
    """Draws points in the colours of their depths. Near points cover far ones."""
    height, width = canvas.shape[:2]
    size = 1 if width < 700 else max(2, round(width / 600))
    far_first = np.argsort(-seen.depth_m)
    left, top = np.floor(seen.pixels[far_first] + 1 - size / 2).astype(int).T
    down, right = np.divmod(np.arange(size * size), size)
    rows = (top[:, None] + down).clip(0, height - 1)
    columns = (left[:, None] + right).clip(0, width - 1)
    canvas[rows, columns] = depth_colours(seen.depth_m[far_first])[:, None]


def draw_depth_legend(canvas: Array) -> None:
    """Draws the scale of depths at the top right, where a LiDAR has the fewest points. An image
    that the legend would mostly cover gets none."""
    height, width = canvas.shape[:2]
    if width < _NARROWEST_WITH_LEGEND_PX or height < _NARROWEST_WITH_LEGEND_PX / 4:
        return
    legend = np.full((34, 200, 3), 24, np.uint8)
    left, length = 10, 160
    legend[5:15, left : left + length] = depth_colours(_FAR_M * np.linspace(0, 1, length) ** 2)
    for depth_m in _LEGEND_TICKS_M:
        column = left + round((length - 1) * (depth_m / _FAR_M) ** 0.5)
        legend[15:18, column] = 255
        draw_text(legend, f"{depth_m}{' m' * (depth_m == _FAR_M)}", (column - 5, 29), 0.38)
    scale = max(min(width // 1000, height // 300), 1)
    canvas[: 34 * scale, -200 * scale :] = cv2.resize(legend, None, fx=scale, fy=scale)


def draw_text(canvas: Array, text: str, start_px: tuple[int, int], scale: float = 0.45) -> None:
    """Writes white text, from the left end of its baseline."""
    cv2.putText(canvas, text, start_px, _FONT, scale, (255, 255, 255), 1, cv2.LINE_AA)


def draw_caption(canvas: Array, text: str) -> None:
    """Writes a line of text on a dark strip at the top left."""
    text = text.encode("ascii", "replace").decode()  # OpenCV 4 has no other letters
    (width, _), _ = cv2.getTextSize(text, _FONT, 0.45, 1)
    canvas[:22, : width + 12] //= 4
    draw_text(canvas, text, (6, 15))
