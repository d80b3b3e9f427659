"""Draws a frame as one picture: its cameras in a grid, and a bird's-eye view beside them."""

import math
from collections import deque
from collections.abc import Iterable

import cv2
import numpy as np

from carla_sync.alignment.drawing import draw_caption, draw_depth_legend, draw_points, draw_text
from carla_sync.dataset.cameras.image_display import coloured
from carla_sync.dataset.catalogue import Role
from carla_sync.geometry.transforms import Array, inverse, rigid, transform_points
from carla_sync.messages.markers import Colour, box_colour
from carla_sync.viewing import colours
from carla_sync.viewing.snapshots import CameraImage, Snapshot, Snapshots

_RING: Colour = (52, 56, 66)
# From the vehicle to the top of the bird's-eye view, and between its rings.
_RANGE_M, _RING_M = 40, 10
_PATH_FRAMES = 600
_TALLEST_COLUMN_PX = 800
# A box's footprint, and a line from its centre to its front.
_FOOTPRINT = np.array([(0, 0), (1, 0), (1, 1), (-1, 1), (-1, -1), (1, -1), (1, 0)]) / 2
# OpenCV takes fractions of a pixel as fixed-point numbers.
_FRACTION_BITS = 4


class Composer:
    """Draws each frame of a bag or folder as one picture for a video. Frames must be given in
    order. The picture's width and height are even, as H.264 needs."""

    def __init__(self, source: Snapshots) -> None:
        self._source, self._classes = source, colours.class_colours(source.frames.sidecar)
        count = len(source.cameras)
        tile_width = 960 if count == 1 else 640 if count <= 4 else 480
        tile_height = 2 * math.ceil(tile_width * source.height_share / 2)
        columns = math.ceil(count / 2 if count <= 6 else math.sqrt(count))
        if count <= 4 and count * tile_height <= _TALLEST_COLUMN_PX:
            columns = min(count, 1)  # wide images, such as KITTI's, go below each other
        rows = math.ceil(count / (columns or 1))
        has_map = bool(source.clouds) or source.has_poses
        height = max(rows * tile_height, 480 * has_map) if count else 720
        left, top = columns * tile_width, (height - rows * tile_height) // 2
        self._canvas = np.zeros((height, left + min(height, 640) * has_map, 3), np.uint8)
        self._tiles = {}
        for number, name in enumerate(source.cameras):
            v, u = top + number // columns * tile_height, number % columns * tile_width
            self._tiles[name] = self._canvas[v : v + tile_height, u : u + tile_width]
        self._map = _BirdsEye(source, self._canvas[:, left:]) if has_map else None
        # By camera, its latest picture with no caption.
        self._latest: dict[str, Array] = {}

    @property
    def size_px(self) -> tuple[int, int]:
        return self._canvas.shape[1], self._canvas.shape[0]

    def draw(self, snapshot: Snapshot) -> Array:
        """Returns the snapshot as a BGR picture, whose memory the next call reuses."""
        for name, tile in self._tiles.items():
            if image := snapshot.images.get(name):
                role = self._source.cameras[name].role
                self._latest[name] = camera_picture(image, role, self._classes, tile.shape[:2])
            tile[:] = 0
            if (picture := self._latest.get(name)) is not None:
                top, left = np.subtract(tile.shape[:2], picture.shape[:2]) // 2
                tile[top : top + picture.shape[0], left : left + picture.shape[1]] = picture
            draw_caption(tile, name if image else f"{name} (no image in this frame)")
        if self._map:
            self._map.draw(snapshot)
        return self._canvas


def camera_picture(
    image: CameraImage, role: Role, classes: Array, room_px: tuple[int, ...]
) -> Array:
    """Scales an image to fit a height and width, and draws its points and boxes on it. `classes`
    are the `class_colours`."""
    pixels, (height, width) = image.pixels, image.pixels.shape[:2]
    scale = min(room_px[0] / height, room_px[1] / width)
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    if role is Role.COLOUR:
        bgr = colours.readable_bgr(pixels, role, classes)
        method = cv2.INTER_AREA if scale <= 0.5 else cv2.INTER_LINEAR
        picture = cv2.resize(bgr, size, interpolation=method)
    else:  # the mean of two class ids or depths means nothing
        for axis, count in enumerate(size[::-1]):
            nearest = (np.arange(count) + 0.5) * pixels.shape[axis] / count
            pixels = pixels.take(nearest.astype(int), axis)
        picture = colours.readable_bgr(pixels, role, classes)

    def resized(pixels: Array) -> Array:
        return (pixels + 0.5) * np.divide(size, (width, height)) - 0.5

    if image.points:
        draw_points(picture, image.points._replace(pixels=resized(image.points.pixels)))
    for class_name, segments_px in image.outlines:
        _draw_lines(picture, resized(segments_px), box_colour(class_name))
    if image.points or (role is Role.DEPTH and pixels.dtype != np.uint8):
        draw_depth_legend(picture)
    return picture


class _BirdsEye:
    """Shows the vehicle's surroundings from above, with its x axis up and its y axis left."""

    def __init__(self, source: Snapshots, panel: Array) -> None:
        self._frames, self._panel = source.frames, panel
        self._px_per_m = len(panel) / (2 * _RANGE_M)
        self._centre_px = (np.array(panel.shape[1::-1]) - 1) / 2
        self._path_m: deque[Array] = deque(maxlen=_PATH_FRAMES)
        self._first_ns: int | None = None
        pieces = [np.stack([line[:-1], line[1:]], axis=1) for line in source.road_lines_m]
        # N x 2 x 3: both ends of each straight piece of the road's lines.
        self._road_m = np.concatenate([np.empty((0, 2, 3)), *pieces])
        self._road_bounds_m = self._road_m.min(axis=1)[:, :2], self._road_m.max(axis=1)[:, :2]
        self._background = np.full(panel.shape, colours.BACKGROUND[::-1], np.uint8)
        u, v = self._centre_px.round().astype(int).tolist()
        for radius_m in range(_RING_M, 2 * _RANGE_M, _RING_M):
            radius_px = round(radius_m * self._px_per_m)
            cv2.circle(self._background, (u, v), radius_px, _RING[::-1], 1, cv2.LINE_AA)
            draw_text(self._background, f"{radius_m} m", (u + radius_px + 3, v), 0.35)

    def draw(self, snapshot: Snapshot) -> None:
        picture = self._background.copy()
        for name, xyz in snapshot.clouds.items():
            self._draw_cloud(picture, xyz, is_radar=self._frames.streams[name].role is Role.RADAR)
        if snapshot.world_from_ego is not None:
            ego_from_world = inverse(snapshot.world_from_ego)
            self._draw_road(picture, snapshot.world_from_ego)
            self._path_m.append(snapshot.world_from_ego[:3, 3])
            path_m = transform_points(ego_from_world, np.array(self._path_m))
            _draw_lines(picture, [self._pixels(path_m)], colours.PATH, 2)
            if boxes := snapshot.boxes:
                poses = ego_from_world @ boxes.world_from_box
                for i in np.flatnonzero(np.hypot(*poses[:, :2, 3].T) < 2 * _RANGE_M).tolist():
                    colour = box_colour(boxes.classes[i])
                    self._draw_box(picture, poses[i], boxes.size_m[i], colour)
            if lights := snapshot.lights:
                centres_px = self._pixels((ego_from_world @ lights.world_from_box)[:, :3, 3])
                for i, (u, v) in enumerate(centres_px.round().astype(int).tolist()):
                    radius_px, rgb = (
                        5 if lights.governs_ego[i] else 3,
                        box_colour(lights.states[i]),
                    )
                    cv2.circle(picture, (u, v), radius_px, rgb[::-1], cv2.FILLED, cv2.LINE_AA)
        # For a vehicle that we did not simulate, only the origin and heading are known.
        box = self._frames.ego_box
        centre_m, size_m = (box.centre_m, box.size_m) if box else ((0, 0, 0), (1, 1, 1))
        self._draw_box(picture, rigid(np.eye(3), centre_m), np.array(size_m), colours.EGO)
        draw_caption(picture, self._caption(snapshot))
        self._panel[:] = picture

    def _caption(self, snapshot: Snapshot) -> str:
        parts = [f"frame {snapshot.index}"]
        if snapshot.time_ns is not None:
            self._first_ns = snapshot.time_ns if self._first_ns is None else self._first_ns
            parts.append(f"{(snapshot.time_ns - self._first_ns) / 1e9:.1f} s")
        if snapshot.speed_m_s is not None:
            parts.append(f"{snapshot.speed_m_s:.1f} m/s")
        if (lights := snapshot.lights) and lights.stop_line_m is not None:
            parts.append(
                f"{lights.states[int(lights.governs_ego.argmax())]} in {lights.stop_line_m:.0f} m"
            )
        return "   ".join(parts)

    def _pixels(self, points_ego: Array) -> Array:
        return self._centre_px - self._px_per_m * points_ego[:, 1::-1]

    def _draw_road(self, picture: Array, world_from_ego: Array) -> None:
        (least_m, greatest_m), place_m = self._road_bounds_m, world_from_ego[:2, 3]
        is_near = (np.maximum(least_m - place_m, place_m - greatest_m) < 2 * _RANGE_M).all(axis=1)
        ends_m = transform_points(inverse(world_from_ego), self._road_m[is_near].reshape(-1, 3))
        _draw_lines(picture, self._pixels(ends_m).reshape(-1, 2, 2), colours.ROAD_LINE)

    def _draw_cloud(self, picture: Array, xyz: Array, *, is_radar: bool) -> None:
        (x, y, z), (height, width) = xyz.T, picture.shape[:2]
        u, v = width / 2 - self._px_per_m * y, height / 2 - self._px_per_m * x
        inside = np.flatnonzero((u >= 0) & (u < width) & (v >= 0) & (v < height))
        cells = v[inside].astype(int) * width + u[inside].astype(int)
        levels = colours.height_levels(z[inside])
        low_first = np.argsort(levels, kind="stable")
        highest = np.zeros((height, width), np.uint8)
        highest.ravel()[cells[low_first]] = levels[low_first]
        if is_radar:  # its few points would be lost among a LiDAR's
            picture[cv2.dilate(highest, np.ones((3, 3), np.uint8)) > 0] = colours.RADAR[::-1]
        else:
            cv2.copyTo(coloured(highest, colours.HEIGHTS[:, ::-1]), highest, picture)

    def _draw_box(self, picture: Array, ego_from_box: Array, size_m: Array, colour: Colour) -> None:
        outline_m = (_FOOTPRINT * size_m[:2]) @ ego_from_box[:3, :2].T + ego_from_box[:3, 3]
        _draw_lines(picture, [self._pixels(outline_m)], colour)


def _draw_lines(picture: Array, lines_px: Iterable[Array], colour: Colour, width: int = 1) -> None:
    fixed = np.rint(np.clip(np.asarray(lines_px), -1e6, 1e6) * 2**_FRACTION_BITS).astype(np.int32)
    cv2.polylines(picture, list(fixed), False, colour[::-1], width, cv2.LINE_AA, _FRACTION_BITS)
