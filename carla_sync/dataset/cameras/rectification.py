"""Works out whether an image is rectified, and how much of a stereo baseline its tf frame already
includes."""

import re
from collections.abc import Collection
from contextlib import suppress

import cv2
import numpy as np

from carla_sync.dataset.cameras.image_display import as_bgr
from carla_sync.dataset.cameras.intrinsics import Intrinsics
from carla_sync.dataset.transforms.buffer import TransformBuffer
from carla_sync.errors import BadInputError
from carla_sync.geometry.camera_model import CameraModel
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array

_RECTIFIED = re.compile(r"(^|[/_])(rect(ified)?|undist(ort(ed)?)?)($|[/_])", re.IGNORECASE)
# This is a share of the image's size. A principal point that is further from the centre was
# calibrated for a larger image.
_OFF_CENTRE = 0.04
# An edge tells the two models apart if they differ on its bend by this much.
_MIN_DIFFERENCE_PX = 0.6
_ROUGHEST_PX = 0.5
_MARGIN = 0.04
_EDGE_SAMPLES, _MOST_EDGES = 32, 1500
_LEAST_VOTES, _MAJORITY = 3, 3
# Two frames are a stereo pair if they are this parallel, and this near to P's baseline apart.
_PARALLEL, _BASELINE_SHARE = 0.05, 0.15


def says_rectified(name: str) -> bool:
    """Says whether a topic's name marks its images as rectified or undistorted."""
    return bool(_RECTIFIED.search(name))


def looks_rectified(info: Intrinsics, pixels: Array) -> bool | None:
    """Says whether an image is rectified, judged by its calibration and by how straight its edges
    are. Returns None if they do not decide."""
    try:
        raw = info.lens(rectified=False)
    except ValueError:
        return None
    if info.is_raw_same_as_rectified:
        return True if info.p[:, 3].any() and np.array_equal(info.r, np.eye(3)) else None
    # Rectifying may crop, and then K still describes the larger image.
    of_k, of_p = info.off_centre(info.k), info.off_centre(info.p)
    if (of_k > _OFF_CENTRE).all() and np.linalg.norm(of_p) < np.linalg.norm(of_k) / 2:
        return True
    if not raw.is_pinhole and pixels.shape[1::-1] == info.size:
        as_is, undistorted = _straight_edges(raw, pixels)
        if max(as_is, undistorted) >= _LEAST_VOTES + _MAJORITY * min(as_is, undistorted):
            return as_is > undistorted
    return None


def _straight_edges(raw: CameraModel, pixels: Array) -> tuple[int, int]:
    """Counts the image regions whose long edges are straight only as recorded, and those whose
    edges are straight only after undistortion."""
    grey = cv2.GaussianBlur(cv2.cvtColor(as_bgr(pixels), cv2.COLOR_BGR2GRAY), (5, 5), 0)
    outlines, _ = cv2.findContours(cv2.Canny(grey, 25, 60), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
    pieces = []
    for length in (max(grey.shape) // share for share in (2, 3, 5, 8, 14)):
        samples = np.linspace(0, length - 1, _EDGE_SAMPLES).astype(int)
        for outline in (outline for outline in outlines if len(outline) >= length >= _EDGE_SAMPLES):
            starts = np.arange(0, len(outline) - length + 1, length // 6)
            pieces.append(outline[starts[:, None] + samples, 0])
    if not pieces:
        return 0, 0
    edges = np.concatenate(pieces).astype(float)
    bend, roughness, length_px = _bends(edges)
    is_smooth = (roughness < _ROUGHEST_PX) & (length_px > max(grey.shape) / 20)
    # A black margin or a burnt-in bar is straight whatever the lens does.
    places = abs(edges / grey.shape[::-1] - 0.5)
    is_inside = (places.min(axis=1) < 0.5 - _MARGIN).all(axis=1)
    kept = np.flatnonzero(is_smooth & is_inside)[:_MOST_EDGES]
    edges, bend, length_px = edges[kept], bend[kept], length_px[kept]
    rays = raw.rays(edges.reshape(-1, 2))[:, :2].reshape(edges.shape)
    ray_bend, _, ray_length = _bends(rays)
    undistorted_bend = ray_bend * length_px / ray_length
    apart_px = abs(bend - undistorted_bend)
    # One edge gives many pieces, so votes count by cell of the image.
    cells = edges.mean(axis=1) // (max(grey.shape) / 12) @ (1, 100)
    as_is, undistorted = (
        len(np.unique(cells[(apart_px > _MIN_DIFFERENCE_PX) & (abs(left) < 0.25 * apart_px)]))
        for left in (bend, undistorted_bend)
    )
    return as_is, undistorted


def _bends(edges: Array) -> tuple[Array, Array, Array]:
    """Fits an arc to each of N edges of M x 2 points, and returns each edge's bulge, its scatter
    about the arc, and its length."""
    chord = edges[:, -1] - edges[:, 0]
    length = np.linalg.norm(chord, axis=1) + 1e-12
    x, y = (edges - edges[:, :1]).transpose(2, 0, 1)
    cos, sin = (chord / length[:, None]).T[..., None]
    along, aside = 2 * (x * cos + y * sin) / length[:, None] - 1, y * cos - x * sin
    terms = np.stack([along**2, along, np.ones_like(along)], axis=1)
    normal = terms @ terms.transpose(0, 2, 1) + 1e-9 * np.eye(3)
    fit = np.linalg.solve(normal, terms @ aside[..., None])
    return fit[:, 0, 0], (aside - (fit * terms).sum(axis=1)).std(axis=1), length


def baseline_in_frame_m(
    info: Intrinsics,
    topic: str,
    frame_id: str,
    first_cameras: Collection[str],
    tree: TransformBuffer,
    time_ns: int,
) -> Array:
    """Returns how much of the stereo baseline in P is already in the tf pose of the image's
    `frame_id`, so that it is not applied twice.

    By REP 104 a stereo pair shares the first camera's frame, but many drivers give the second its
    own, and leave the baseline in P too. `first_cameras` are the frames of the cameras whose P has
    no baseline.
    """
    shift_m = info.baseline_m
    if not frame_id or frame_id in first_cameras:
        return np.zeros(3)
    offsets_m = {}
    for other in tree.links.routes(frame_id):
        with suppress(NoPose, BadInputError):
            own_from_other = tree.mount(frame_id, other, time_ns)
            if abs(own_from_other[:3, :3] - np.eye(3)).max() < _PARALLEL:
                offsets_m[other] = own_from_other[:3, 3]
    reach_m = _BASELINE_SHARE * np.linalg.norm(shift_m)
    partners = [other for other, m in offsets_m.items() if np.linalg.norm(m - shift_m) < reach_m]
    if partners:
        return offsets_m[max(partners, key=lambda other: other in first_cameras)]
    if any(np.linalg.norm(m) < reach_m for other, m in offsets_m.items() if other in first_cameras):
        return np.zeros(3)
    # The first camera is not on tf, so only the names can decide.
    camera = re.sub(r"(_optical|_frame|_link)+$", "", frame_id.rpartition("/")[2])
    is_in_topic = any(f"/{name}/" in f"/{topic}/" for name in (camera, camera.replace("_", "/")))
    is_own = "right" in camera or (is_in_topic and "right" not in topic)
    return np.append(info.p[:2, 3] / info.p.diagonal()[:2], 0) * is_own
