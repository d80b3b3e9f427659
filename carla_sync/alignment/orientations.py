"""Searches all orientations for rough mounts of a camera, from one or a few scenes.

The image's straight lines suggest which way is up. For each such direction the image is laid out as
a panorama round the LiDAR's upright axis, and an FFT correlates it with the LiDAR's edges at every
heading at once. The edges are seen from a grid of positions, as the camera's position is unknown
too. A finer grid, which would be too slow for every tilt, is tried with the likeliest ones.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

import cv2
import numpy as np
from scipy import fft
from scipy.spatial.transform import Rotation

from carla_sync.alignment.camera_motion import small_grey
from carla_sync.alignment.score import SEARCH_DEG
from carla_sync.alignment.wide_score import NEAR_THE_LIDAR, WideFrame
from carla_sync.geometry.camera_model import CameraModel
from carla_sync.geometry.transforms import Array, rigid

_COLUMNS = 600
_PIXEL_RAD = math.tau / _COLUMNS
# These spatial frequencies are in cycles for each revolution. Lower ones only tell a busy side of
# the scene from a bare one, and the blur leaves little of higher ones.
_LOWEST, _HIGHEST = 20, 270
_PITCH_STEP_DEG, _ROLL_STEP_DEG, _TILTS, _TILTS_AT_ONCE = 0.75, 1.5, 600, 50
_LIKELIEST_TILTS = 2 * _TILTS_AT_ONCE
# Most cameras are upright to within this roll and pitch, which are tried whatever the lines say.
_USUAL_ROLL_DEG, _USUAL_PITCH_DEG, _MOST_PITCH_DEG = 3.0, 15.0, 75.0
_MOST_LINES = 300
# Poles lean and the ground slopes, so a line may miss the upright direction by this much.
_LINE_MISS_DEG = 4.0
# How far the truth may be from a rotation that visual odometry and the LiDAR's trajectory give.
MOTION_MISS_DEG = 4.0
PLACE_STEP_M = 0.55


def _grid_m(step_m: float, reach_m: float) -> Array:
    """Gives the points of a cubic grid that lie within reach of the LiDAR."""
    count = int(reach_m / step_m)
    points_m = step_m * (np.indices([2 * count + 1] * 3).reshape(3, -1).T - count)
    return points_m[np.linalg.norm(points_m, axis=1) < reach_m]


_PLACES_M = _grid_m(PLACE_STEP_M, 2.5 * PLACE_STEP_M)
# Midway between two of those places, edges that are 10 m away miss by more than a degree, and half
# of the score is lost. Every other point of a grid leaves smaller gaps than a wider grid would.
_FINE_STEP_M = PLACE_STEP_M / 3
_FINE_PLACES_M = _grid_m(_FINE_STEP_M, 2.1 * PLACE_STEP_M)
_FINE_PLACES_M = _FINE_PLACES_M[np.ptp(np.rint(_FINE_PLACES_M / _FINE_STEP_M) % 2, axis=1) == 0]


def rough_mounts(
    frames: Sequence[WideFrame], given_m: Array | None, likely: Array | None, count: int
) -> list[Array]:
    """Returns the best distinct transforms to the camera from the LiDAR's level frame (z up).

    The camera is tried at a grid of positions around the LiDAR, and at `given_m`. If some rotations
    are known to be `likely`, only their tilts are tried.
    """
    if not len(tilts := _tilts(frames, likely)):
        return []
    elevations = np.concatenate([_angles(frame.xyz)[1] for frame in frames])
    low, high = np.percentile(elevations, (2, 98)) / _PIXEL_RAD + (-2, 3)
    rows, deviation = np.arange(round(low), round(high)), 0.0
    # By heading and tilt: the best score round the LiDAR, its place, and the score at `given_m`.
    round_lidar, at_given = np.full((2, _COLUMNS, len(tilts)), -np.inf)
    best_places_m = np.zeros((_COLUMNS, len(tilts), 3))

    def images(count: int, first: int = 0) -> Iterator[tuple[slice, Array]]:
        for start in range(first, count, _TILTS_AT_ONCE):
            some = slice(start, start + _TILTS_AT_ONCE)
            yield some, _image_spectra(frames, tilts[some], rows)

    def look_from(places_m: Array, spectra: Iterable[tuple[slice, Array]], *also_m: Array) -> None:
        nonlocal deviation
        every_m = np.vstack([places_m, *also_m])
        edges = np.concatenate([_edge_spectra(frame, every_m, rows) for frame in frames], axis=2)
        costs = np.square(places_m / NEAR_THE_LIDAR.deviation_m).sum(axis=1, dtype=np.float32) / 2
        for some, image in spectra:
            scores = fft.irfft(edges @ image, _COLUMNS, axis=0)
            deviation = deviation or scores.std() or 1
            if also_m:
                at_given[:, some] = scores[:, -1]
            scores = scores[:, : len(places_m)]
            nats = scores * abs(scores) / (2 * deviation**2) - costs[:, None]
            is_better = (highest := nats.max(axis=1)) > round_lidar[:, some]
            round_lidar[:, some][is_better] = highest[is_better]
            best_places_m[:, some][is_better] = places_m[nats.argmax(axis=1)[is_better]]

    # On a drive, visual odometry has already narrowed the rotation down, so no finer grid is
    # needed.
    fine_count = _LIKELIEST_TILTS if likely is None else 0
    likeliest = list(images(fine_count))
    every_image = chain(likeliest, images(len(tilts), fine_count))
    look_from(_PLACES_M, every_image, *([] if given_m is None else [given_m]))
    if likeliest:
        for some_m in np.array_split(_FINE_PLACES_M, len(_FINE_PLACES_M) // len(_PLACES_M) + 1):
            look_from(some_m, likeliest)
    spins = Rotation.from_rotvec(np.outer(-np.arange(_COLUMNS) * _PIXEL_RAD, (0, 0, 1))).as_matrix()

    def best(table: Array, places_m: Array, count: int) -> list[Array]:
        heading, tilt = np.unravel_index(np.argsort(-table, axis=None)[: 50 * count], table.shape)
        rotations, at_m = tilts[tilt] @ spins[heading], places_m[heading, tilt]
        kept = islice(separate(rotations, _ROLL_STEP_DEG), count)
        return [rigid(rotations[i], -rotations[i] @ at_m[i]) for i in kept]

    found = best(round_lidar, best_places_m, count)
    if given_m is not None:
        found += best(at_given, np.broadcast_to(given_m, best_places_m.shape), count // 4)
    return found


def searches_covered(*, is_position_given: bool) -> float:
    """Returns how many local searches it would take to try as many mounts as this one does."""
    cubic_deg = _TILTS * _PITCH_STEP_DEG * _ROLL_STEP_DEG * 360
    free_places = len(_PLACES_M) + len(_FINE_PLACES_M) * _LIKELIEST_TILTS / _TILTS
    places = 1 if is_position_given else free_places
    return places * cubic_deg / (4 / 3 * math.pi * SEARCH_DEG**3)


def separate(rotations: Array, apart_deg: float) -> Iterator[int]:
    """Chooses the rotation matrices that lie at least this far from every earlier choice."""
    flat, is_open = rotations.reshape(-1, 9), np.ones(len(rotations), bool)
    while is_open.any():
        yield (chosen := int(is_open.argmax()))
        is_open &= flat @ flat[chosen] < 1 + 2 * math.cos(math.radians(apart_deg))


def _angles(xyz: Array) -> tuple[Array, Array]:
    x, y, z = xyz.T
    return np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))


def _edge_spectra(frame: WideFrame, places_m: Array, rows: Array) -> Array:
    """Draws the LiDAR's edges as a panorama from each candidate camera position, and returns the
    FFTs along the azimuth. The axes are frequency, position, and row and gradient layer."""
    panoramas = np.zeros((len(places_m), len(rows) * 4 * _COLUMNS), np.float32)
    for panorama, place_m in zip(panoramas, places_m.astype(np.float32), strict=True):
        column, row = np.rint(np.divide(_angles(frame.xyz - place_m), _PIXEL_RAD)).astype(int)
        of = (row >= rows[0]) & (row <= rows[-1])
        cells = ((row - rows[0]) * 4 + frame.layer) * _COLUMNS + column % _COLUMNS
        panorama[:] = np.bincount(cells[of], frame.weight[of], len(panorama))
    spectra = fft.rfft(panoramas.reshape(len(places_m), -1, _COLUMNS))[..., :_HIGHEST]
    spectra *= 1 - np.exp(-np.square(np.arange(_HIGHEST, dtype=np.float32) / _LOWEST))
    return np.ascontiguousarray(spectra.transpose(2, 0, 1))


def _image_spectra(frames: Sequence[WideFrame], tilts: Array, rows: Array) -> Array:
    """Warps the images' gradients to a panorama for each candidate tilt, and returns the conjugate
    FFTs along the azimuth. The result has the shape (frequencies, frames x rows x 4 gradient
    channels, tilts)."""
    azimuth, elevation = np.meshgrid(np.arange(_COLUMNS) * _PIXEL_RAD, rows * _PIXEL_RAD)
    rays = np.dstack([np.cos(azimuth), np.sin(azimuth), np.tan(elevation)]).reshape(-1, 3)
    spectra = []
    for tilt in tilts:
        seen, pixels = frames[0].lens.in_view(rays @ tilt.T), np.full((len(rays), 2), -1e3)
        pixels[seen.indices] = seen.pixels
        layers = [frame.layers_at(pixels.reshape(len(rows), -1, 2), tilt) for frame in frames]
        spectra.append(fft.rfft(np.vstack(layers), axis=1)[:, :_HIGHEST].conj())
    return np.transpose(spectra, (2, 1, 3, 0)).reshape(_HIGHEST, -1, len(tilts)).copy()


def _tilts(frames: Sequence[WideFrame], likely: Array | None) -> Array:
    """Returns the camera's rolls and pitches that are worth trying, as rotation matrices to the
    camera from a level frame whose x axis has the camera's heading."""
    pitches_deg = np.arange(-_MOST_PITCH_DEG, _MOST_PITCH_DEG, _PITCH_STEP_DEG)
    rolls_deg = np.arange(-180, 180, _ROLL_STEP_DEG)
    pitch, roll = np.reshape(np.meshgrid(pitches_deg, rolls_deg), (2, -1))
    is_usual = (abs(90 - abs(roll)) >= 90 - _USUAL_ROLL_DEG) & (abs(pitch) <= _USUAL_PITCH_DEG)
    pitch, roll = np.radians([pitch, roll])
    ups = np.column_stack([np.sin(roll), -np.cos(roll), np.tan(pitch)]) * np.cos(pitch)[:, None]
    if likely is not None:
        of = (ups @ likely[:, :, 2].T).max(axis=1) > math.cos(math.radians(MOTION_MISS_DEG))
        ups, is_usual = ups[of], is_usual[of]
    if len(ups) > _TILTS:
        votes = np.sum([_votes(frame.picture_bgr, frame.lens, ups) for frame in frames], axis=0)
        # The likeliest come first. They may be upside down, as they are also for an upright camera
        # if the LiDAR was levelled by a ceiling. The other upright ones follow, and then the rest.
        rank = np.where(is_usual & (ups[:, 1] < 0), 1, 2)
        rank[np.lexsort((-votes, ~is_usual))[:_LIKELIEST_TILTS]] = 0
        ups = ups[np.lexsort((-votes, rank))[:_TILTS]]
    ahead = (0, 0, 1) - ups * ups[:, 2:]
    ahead /= np.linalg.norm(ahead, axis=1, keepdims=True)
    return np.stack([ahead, np.cross(ups, ahead), ups], axis=2)


def _votes(picture_bgr: Array, lens: CameraModel, directions: Array) -> Array:
    """Adds up the lengths of the image's lines that point at each direction."""
    grey, shrink = small_grey(picture_bgr)
    lines = cv2.createLineSegmentDetector().detect(grey)[0]
    ends = lens.rays(np.reshape([] if lines is None else lines, (-1, 2)) / shrink)
    ends = (ends / np.linalg.norm(ends, axis=1, keepdims=True)).reshape(-1, 2, 3)
    normals = np.nan_to_num(np.cross(ends[:, 0], ends[:, 1]))
    lengths = np.linalg.norm(normals, axis=1)
    kept = np.argsort(-lengths)[: min(_MOST_LINES, np.count_nonzero(lengths))]
    across, along = (
        directions.astype(np.float32) @ unit.T.astype(np.float32)
        for unit in (normals[kept] / lengths[kept, None], ends[kept].mean(axis=1))
    )
    misses = across**2 / (1 - along**2).clip(min=1e-6) / math.radians(_LINE_MISS_DEG) ** 2
    return (1 - misses).clip(min=0) @ lengths[kept].astype(np.float32)
