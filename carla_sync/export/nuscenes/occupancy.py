"""Builds occupancy grids in Occ3D's format, from the labelled sweeps around each sample."""

import io
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from carla_sync.dataset.class_labels import OBJECT_FIELDS
from carla_sync.dataset.ground_truth import Boxes
from carla_sync.errors import BadInputError, Option
from carla_sync.export.nuscenes.annotations import CATEGORIES
from carla_sync.export.nuscenes.channels import SampleData
from carla_sync.export.nuscenes.lidarseg import PointLabeller
from carla_sync.files.output import write_new
from carla_sync.geometry.boxes import points_inside
from carla_sync.geometry.camera_model import CameraModel
from carla_sync.geometry.transforms import Array, inverse, transform_points

_SHAPE, _CELL_M = (200, 200, 16), 0.4
_CELLS = int(np.prod(_SHAPE))
_CORNER_M = np.array([-40, -40, -1], np.float32)
# Occ3D's numbers for the categories that our points can have. Any other is 0.
_CLASSES = {
    "vehicle.bicycle": 2,
    "vehicle.bus.rigid": 3,
    "vehicle.car": 4,
    "vehicle.motorcycle": 6,
    "human.pedestrian.adult": 7,
    "vehicle.truck": 10,
    "flat.driveable_surface": 11,
    "flat.other": 12,
    "flat.sidewalk": 13,
    "flat.terrain": 14,
    "static.manmade": 15,
    "static.vegetation": 16,
}
_FREE = 17
_ROAD_USERS, _GROUND = range(1, 11), range(11, 15)
_BY_CATEGORY = np.array([_CLASSES.get(name, 0) for name in CATEGORIES], np.uint8)
_EGO = CATEGORIES.index("vehicle.ego")
# A grid is made of this many samples before and after its own, so memory stays bounded.
_REACH = 10
# A point further than this outside its own box was smeared by the object's motion.
_BOX_MARGIN_M = 0.1
# Rays are followed at half a cell, and to the grid's corners.
_STEPS_M = np.arange(0, 60, _CELL_M / 2, dtype=np.float32)
# Rays and cells are taken a few at a time, which keeps each thread's arrays small.
_RAYS_AT_ONCE, _PARTS = 200, 4
# The places that rays crossed are most of a sample's memory, so they are 16-bit multiples of this.
_UNIT_M = 0.002

Job = Callable[[], None]


@dataclass(frozen=True, eq=False)
class _Sample:
    """Holds what one sample's sensors saw. Points are N x 4: x, y, z and the class."""

    path: Path
    world_from_ego: Array
    # In the vehicle's frame: points that stand still, points that may move but have no box, and
    # N x 3 places that a ray crossed, in multiples of _UNIT_M.
    still: Array
    unboxed: Array
    crossed: Array
    # By object id, points in the frame of its box.
    on_objects: dict[int, list[Array]]
    boxes: Boxes | None
    # Each camera's pose in the vehicle's frame, and its model.
    cameras: Sequence[tuple[Array, CameraModel]]


class Occupancy:
    """Builds one scene's occupancy grids. A sample's grid also uses the sweeps of the next few
    samples, so it is written only once those have been added."""

    def __init__(self, folder: Path, labeller: PointLabeller, reference: str) -> None:
        self._folder, self._labeller, self._reference = folder, labeller, reference
        self._window: deque[_Sample] = deque(maxlen=2 * _REACH + 1)

    def add(
        self, sample: str, readings: Sequence[SampleData], boxes: Boxes | None
    ) -> Iterator[Job]:
        """Adds a sample's sweeps and images, and yields a job for any grid that is now ready. The
        first reading gives the vehicle's pose."""
        self._window.append(self._observe(sample, readings, boxes))
        if len(self._window) > _REACH:
            yield self._job(len(self._window) - _REACH - 1)

    def finish(self) -> Iterator[Job]:
        """Returns the jobs that write the scene's last grids."""
        return map(self._job, range(len(self._window))[-_REACH:])

    def _job(self, index: int) -> Job:
        nearby = list(self._window)[max(index - _REACH, 0) : index + _REACH + 1]
        return partial(_write, self._window[index], nearby)

    def _observe(self, sample: str, readings: Sequence[SampleData], boxes: Boxes | None) -> _Sample:
        ego_from_world = inverse(readings[0].world_from_ego)
        still, unboxed, crossed, cameras = [], [], [], []
        on_objects: dict[int, list[Array]] = {}
        for data in readings:
            ego_from_sensor = ego_from_world @ data.world_from_ego @ data.ego_from_sensor
            if data.lens:
                cameras.append((ego_from_sensor, data.lens))
            if (sweep := data.sweep) is None:
                continue
            if (labels := self._labeller.labels(sweep, data.ego_from_sensor, boxes)) is None:
                continue
            points = np.column_stack([sweep.xyz, _BY_CATEGORY[labels]])
            is_left, object_ids = labels != _EGO, sweep.field(*OBJECT_FIELDS)
            crossed.append(_crossed(ego_from_sensor, points[is_left]))
            if boxes and object_ids is not None:
                for object_id, held in _in_boxes(data, points, object_ids, boxes):
                    on_objects.setdefault(object_id, []).append(held)
                is_left &= ~np.isin(object_ids, boxes.ids)
            points = _moved(ego_from_sensor, points[is_left])
            may_move = np.isin(points[:, 3], _ROAD_USERS)
            still.append(points[~may_move])
            unboxed.append(points[may_move])
        if not still:
            raise BadInputError(
                "Occupancy needs labelled points, and no sensor that is exported with the "
                f"reference, {self._reference}, has them; record with a semantic LiDAR, or with "
                "`point_labels: true` on a LiDAR. If the bag has such a LiDAR, make it the "
                "reference.",
                *map(Option, ("reference", "occupancy")),
            )
        return _Sample(
            self._folder / sample / "labels.npz",
            readings[0].world_from_ego,
            np.vstack(still),
            np.vstack(unboxed),
            np.vstack(crossed),
            on_objects,
            boxes,
            cameras,
        )


def _in_boxes(
    data: SampleData, points: Array, object_ids: Array, boxes: Boxes
) -> Iterator[tuple[int, Array]]:
    """Yields each object's points in the frame of its box."""
    assert data.sweep is not None
    world_from_sensor, offsets_s = data.world_from_ego @ data.ego_from_sensor, data.sweep.offsets_s
    boxes = boxes.at(data.time_ns)
    for index in np.flatnonzero(np.isin(boxes.ids, object_ids)).tolist():
        box_from_world, own = inverse(boxes.world_from_box[index]), object_ids == boxes.ids[index]
        held = _moved(box_from_world @ world_from_sensor, points[own])
        if offsets_s is not None:
            velocity_m_s = box_from_world[:3, :3] @ boxes.velocity_m_s[index]
            held[:, :3] -= np.outer(offsets_s[own], velocity_m_s)
        is_inside = (abs(held[:, :3]) <= boxes.size_m[index] / 2 + _BOX_MARGIN_M).all(axis=1)
        yield boxes.ids[index], held[is_inside]


def _moved(a_from_b: Array, points: Array) -> Array:
    return np.column_stack([transform_points(a_from_b, points[:, :3]), points[:, 3]])


def _cells_of(xyz_m: Array) -> Array:
    """Returns each point's index in the flattened grid, or one past the end if it is outside."""
    along_axes = ((xyz_m[..., axis] - _CORNER_M[axis]) / _CELL_M for axis in range(3))
    x, y, z = (np.floor(cells).astype(np.int32) for cells in along_axes)
    is_inside = (np.minimum(np.minimum(x, y), z) >= 0) & (np.maximum(x, y) < _SHAPE[0])
    return np.where(is_inside & (z < _SHAPE[2]), (x * _SHAPE[1] + y) * _SHAPE[2] + z, _CELLS)


def _centres_m(cells: Array) -> Array:
    return (np.column_stack(np.unravel_index(cells, _SHAPE)) + 0.5) * _CELL_M + _CORNER_M


def _along_rays(start_m: Array, ends_m: Array, shares: Array) -> Iterator[tuple[Array, Array]]:
    """Samples S points along each ray, in batches of R rays. Yields the R x S x 3 points and their
    R x S grid cells. A point beyond the fraction `shares` of its ray's length counts as outside the
    grid."""
    lengths_m = np.linalg.norm(ends_m - start_m, axis=1).clip(1e-6)
    directions = ((ends_m - start_m) / lengths_m[:, None]).astype(np.float32)
    reaches_m = lengths_m * shares
    # Rays of a similar length go together, so that few points are beyond their ends.
    order = np.argsort(reaches_m)
    for first in range(0, len(order), _RAYS_AT_ONCE):
        rays = order[first : first + _RAYS_AT_ONCE]
        steps_m = _STEPS_M[: _STEPS_M.searchsorted(reaches_m[rays[-1]]) + 1]
        # Each coordinate is contiguous, since NumPy is slow along an axis of three.
        along_m = np.ascontiguousarray(directions[rays].T)[..., None] * steps_m
        along_m += start_m.astype(np.float32)[:, None, None]
        along_m = along_m.transpose(1, 2, 0)
        yield along_m, np.where(steps_m < reaches_m[rays, None], _cells_of(along_m), _CELLS)


def _crossed(ego_from_sensor: Array, points: Array) -> Array:
    """Returns one point in each cell that the sweep's rays pass through."""
    points, start_m = _moved(ego_from_sensor, points), ego_from_sensor[:3, 3]
    # Rays that end in one cell cross nearly the same cells.
    ends = np.floor(points[:, :3] / _CELL_M).astype(np.int64) @ (1 << 40, 1 << 20, 1)
    points = points[np.unique(ends, return_index=True)[1]]
    # A ray stops a cell short. It would otherwise free the cells of the ground that it skims.
    offsets_m = points[:, :3] - start_m
    is_ground = np.isin(points[:, 3], _GROUND)
    spans_m = np.where(is_ground, abs(offsets_m[:, 2]), np.linalg.norm(offsets_m, axis=1))
    is_crossed, places = np.zeros(_CELLS + 1, bool), [np.empty((0, 3), np.int16)]
    is_crossed[_CELLS] = True
    for along_m, cells in _along_rays(start_m, points[:, :3], 1 - _CELL_M / spans_m.clip(_CELL_M)):
        is_new = ~is_crossed[cells]
        new, firsts = np.unique(cells[is_new], return_index=True)
        is_crossed[new] = True
        places.append(np.rint(along_m[is_new][firsts] / _UNIT_M).astype(np.int16))
    return np.vstack(places)


def _write(own: _Sample, nearby: Sequence[_Sample]) -> None:
    ego_from_world, boxes = inverse(own.world_from_ego), own.boxes
    poses = (
        dict(zip(boxes.ids, ego_from_world @ boxes.world_from_box, strict=True)) if boxes else {}
    )
    keys, is_seen = [_keys_of(own.unboxed)], np.zeros(_CELLS + 1, bool)
    for other in nearby:
        own_from_other = ego_from_world @ other.world_from_ego
        keys.append(_keys_of(_moved(own_from_other, other.still)))
        for object_id in poses.keys() & other.on_objects.keys():
            keys += [_keys_of(_moved(poses[object_id], p)) for p in other.on_objects[object_id]]
        crossed_m = other.crossed * np.float32(_UNIT_M)
        is_seen[_cells_of(transform_points(own_from_other, crossed_m))] = True
    if boxes and poses:  # rays crossed an object's place before it came, or after it left
        half_m, ego_from_box = (boxes.size_m + _CELL_M) / 2, np.array(list(poses.values()))
        for cells in np.array_split(np.flatnonzero(is_seen[:-1]), _PARTS):
            for held in points_inside(ego_from_box, half_m, _centres_m(cells)):
                is_seen[cells[held]] = False
    semantics = _commonest_classes(np.concatenate(keys))
    is_seen |= semantics != _FREE
    grids = np.array([semantics, is_seen, is_seen & _in_sight(semantics, own.cameras)])
    semantics, lidar, camera = grids[:, :-1].reshape(-1, *_SHAPE)
    file = io.BytesIO()
    np.savez_compressed(file, semantics=semantics, mask_lidar=lidar, mask_camera=camera)
    write_new(own.path, file.getbuffer())


def _keys_of(points: Array) -> Array:
    """Packs each point's cell and class into one number."""
    return _cells_of(points) * _FREE + points[:, 3].astype(np.int32)


def _commonest_classes(keys: Array) -> Array:
    pairs, counts = np.unique(keys, return_counts=True)
    cells, classes = np.divmod(pairs[np.argsort(-counts, kind="stable")], _FREE)
    cells, commonest = np.unique(cells, return_index=True)
    semantics = np.full(_CELLS + 1, _FREE, np.uint8)
    semantics[cells] = classes[commonest]
    semantics[-1] = _FREE
    return semantics


def _in_sight(semantics: Array, cameras: Sequence[tuple[Array, CameraModel]]) -> Array:
    """Returns a mask of the cells that the cameras can see. A ray is cast towards each occupied
    cell in view, and marks the cells up to the first occupied one."""
    is_occupied, in_sight = semantics != _FREE, np.zeros(_CELLS + 1, bool)
    targets_m = _centres_m(np.flatnonzero(is_occupied))
    # A ray to the middle of a cell of the ground would end in the nearer ones, so aim at its top.
    targets_m[np.isin(semantics[is_occupied], _GROUND), 2] += 0.49 * _CELL_M
    for ego_from_camera, lens in cameras:
        in_view = lens.in_view(transform_points(inverse(ego_from_camera), targets_m))
        start_m, ends_m = ego_from_camera[:3, 3], targets_m[in_view.indices]
        beyond = 1 + _CELL_M / np.linalg.norm(ends_m - start_m, axis=1).clip(_CELL_M)
        for _, cells in _along_rays(start_m, ends_m, beyond):
            hits = is_occupied[cells]
            hits[:, -1] = True  # a ray that meets nothing is followed to its end
            in_sight[cells[np.arange(hits.shape[1]) <= hits.argmax(axis=1)[:, None]]] = True
    return in_sight
