"""A street of pillars with exact truth, recorded as any driver might."""

import cv2
import numpy as np

from carla_sync.api import open_dataset
from support import drives
from support.drives import OPTICAL_FROM_BODY, pose
from support.foreign_bags import T0, S, messages, write_bag
from support.recordings import moved

SIZE = 320, 200
K = np.array([[240.0, 0, 159.5], [0, 240, 99.5], [0, 0, 1]])
BASE_FROM_LIDAR = pose((0.5, 0, 1.9))
BASE_FROM_CAMERA = pose((0.9, -0.1, 1.5)) @ OPTICAL_FROM_BODY.T
# Few enough to be quick, for tests that need only a place in the image.
POINTS = np.random.default_rng(0).uniform((6, -2, -1.5), (25, 2, 1), (60, 3))
BLANK = np.zeros((*SIZE[::-1], 3), np.uint8)

_random = np.random.default_rng(4)
_CORNERS = np.array([(x, y, 0) for x in range(-9, 34, 5) for y in (-6, 4)]) + _random.uniform(
    (0, 0, 0), (2, 1.5, 0), (18, 3)
)
_PILLARS = np.stack([_CORNERS, _CORNERS + _random.uniform((1, 1, 3), (2, 2, 7), (18, 3))], axis=1)


def ns(time_s):
    return T0 + round(time_s * S)


def straight(time_s):
    return pose((9 * time_s, 0, 0))


def hits(origins, rays):
    """How far each ray goes, and what it meets: -1 for the road, or a pillar's number."""
    with np.errstate(divide="ignore", invalid="ignore"):
        reach = np.where(rays[:, 2] < 0, -origins[..., 2] / rays[:, 2], np.inf)
        met = np.full(len(rays), -1)
        for number, corners in enumerate(_PILLARS):
            planes = (corners[:, None] - origins) / rays
            enters, leaves = planes.min(axis=0).max(axis=1), planes.max(axis=0).min(axis=1)
            nearer = (enters > 0) & (enters < np.minimum(leaves, reach))
            reach[nearer], met[nearer] = enters[nearer], number
    return reach, met


def photo(k=K, d=None, size=SIZE):
    pixels = np.dstack(np.meshgrid(*map(np.arange, size))).reshape(-1, 1, 2).astype(float)
    rays = np.insert(cv2.undistortPoints(pixels, k, d)[:, 0], 2, 1, axis=1)
    rays = rays @ BASE_FROM_CAMERA[:3, :3].T
    reach, met = hits(BASE_FROM_CAMERA[:3, 3], rays)
    storeys = np.where(met < 0, 0, reach) * rays[:, 2] // 1.3
    shades = np.where(met < 0, 250, (met + storeys) * 67 % 170).astype(np.uint8)
    return cv2.cvtColor(shades.reshape(size[::-1]), cv2.COLOR_GRAY2BGR)


def sweep(path, start_s, noise_m=0.0, has_rings=True):
    """The points as measured over 0.1 s, their times from its start, and their true places."""
    random = np.random.default_rng(round(start_s * 100))
    times_s = np.arange(400) / 4000
    elevations = np.radians(np.linspace(-12, 14, 20))[:, None] + np.zeros(400)
    if not has_rings:
        elevations = random.uniform(elevations.min(), elevations.max(), elevations.shape)
    azimuths = np.pi * (1 - 20 * times_s)
    level = np.cos(elevations)
    rays = np.dstack([level * np.cos(azimuths), level * np.sin(azimuths), np.sin(elevations)])
    poses = np.array([path(start_s + time_s) @ BASE_FROM_LIDAR for time_s in times_s])
    world_rays = np.einsum("cij,rcj->rci", poses[:, :3, :3], rays).reshape(-1, 3)
    origins = np.tile(poses[:, :3, 3], (20, 1))
    reach = hits(origins, world_rays)[0] + random.normal(0, noise_m, len(origins))
    seen = reach < 50
    measured = rays.reshape(-1, 3)[seen] * reach[seen, None]
    return (
        measured,
        np.tile(times_s, 20)[seen],
        origins[seen] + world_rays[seen] * reach[seen, None],
    )


class Recording:
    """Times are seconds from the start, and every message is received at its own."""

    def __init__(self, base="base_link"):
        self.records = []
        if base:
            self.link(0, base, "lidar", BASE_FROM_LIDAR, "/tf_static")
            self.link(0, base, "camera", BASE_FROM_CAMERA, "/tf_static")

    def link(self, time_s, parent, child, parent_from_child, topic="/tf"):
        self.records.append(drives.tf(ns(time_s), parent, child, parent_from_child, topic))

    def move(self, parent, child, path=straight, hz=50, late_s=0, topic="/tf", until_s=1.2):
        for time_s in np.arange(-0.2, until_s, 1 / hz) + late_s:
            self.link(time_s, parent, child, path(time_s), topic)

    def cloud(self, time_s, xyz=POINTS, frame="lidar", topic="/lidar/points", **columns):
        layout = [(name, np.asarray(values).dtype) for name, values in columns.items()]
        *_, message = drives.lidar(ns(time_s), xyz, layout, **columns)
        message.header.frame_id = frame
        self.records.append((topic, ns(time_s), message))

    def image(self, time_s, pixels=BLANK, frame="camera", topic="/cam/image_raw", encoding="bgr8"):
        message = messages().image(ns(time_s), pixels, encoding, frame=frame)
        self.records.append((topic, ns(time_s), message))

    def info(self, time_s, k=K, frame="camera", topic="/cam/camera_info", size=SIZE, **fields):
        message = messages().camera_info(ns(time_s), k, ())
        message.header.frame_id, (message.width, message.height) = frame, size
        for name, value in fields.items():
            is_matrix = name in ("d", "r", "p")
            setattr(message, name, np.array(value, float).ravel() if is_matrix else value)
        self.records.append((topic, ns(time_s), message))
        return message

    def sense(self, count=3, late_s=0.03):
        """The ordinary sensors."""
        for time_s in np.arange(count) / 10:
            self.cloud(time_s)
            self.image(time_s + late_s)
            self.info(time_s + late_s)
        return self

    def write(self, folder):
        return write_bag(folder, drives.in_time_order(self.records))


def pixels_of(camera_from_lidar, k=K, xyz=POINTS):
    scaled = moved(camera_from_lidar, xyz) @ np.transpose(k)
    return scaled[:, :2] / scaled[:, 2:]


def mounted(path=None, late_s=0.03, time_s=0, base_from_camera=BASE_FROM_CAMERA):
    """Camera from LiDAR, with the motion between a sweep and its image."""
    motion = np.linalg.inv(path(time_s + late_s)) @ path(time_s) if path else np.eye(4)
    return np.linalg.inv(base_from_camera) @ motion @ BASE_FROM_LIDAR


def error_px(source, truth, frame=0, camera=None, **options):
    with open_dataset(source, **options) as dataset:
        seen = dataset[frame].project(camera)
    assert len(seen.indices) > 10
    return abs(seen.pixels - truth[seen.indices]).max()
