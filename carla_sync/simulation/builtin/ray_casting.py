"""Casts rays into the world. Cameras, LiDARs and radars all use this, so they see one geometry."""

from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from carla_sync.geometry.boxes import corners, pixel_windows, ray_spans
from carla_sync.geometry.camera_model import Pinhole
from carla_sync.geometry.transforms import Array, inverse
from carla_sync.rig.labels import TAGS
from carla_sync.simulation.builtin import roads
from carla_sync.simulation.builtin.world import World

# What a ray met: nothing, a material of the ground, or a block.
SKY, FIRST_GROUND = 0, 1
FIRST_BLOCK = FIRST_GROUND + len(roads.TAGS)

# These are the reflectivities of black and of white paint.
_DIFFUSE_REFLECTIVITY = (0.02, 0.6)
_RETROREFLECTIVE = ("RoadLines", "TrafficSigns")
_ROUNDING_RAD = 1e-12
# Rays are in single precision, so one may hit a block that lies this far beside it.
_GRAZING_M = 0.01

RayWindow = tuple[slice, Any]


class Faces(NamedTuple):
    """Holds the points at which rays hit one block, which is one of the boxes that the world is
    made of."""

    block: int
    window: RayWindow
    mask: Array
    # In the block's frame: 3 x N rays and hit points, and the axis that each face is normal to.
    rays: Array
    points_m: Array
    axis: Array


class RayHits:
    """Holds the nearest hit of each ray in a 3 x H x W array of directions. A distance is a
    multiple of the length of the ray's direction vector, and is at most `far`."""

    def __init__(
        self,
        world: World,
        world_from_blocks: Array,
        world_from_sensor: Array,
        rays: Array,
        far: float,
    ) -> None:
        self.world = world
        self.world_from_blocks = world_from_blocks
        self.sensor_from_blocks = inverse(world_from_sensor) @ world_from_blocks
        self._origin = world_from_sensor[:3, 3].astype(np.float32)
        self._rays = _rotated(world_from_sensor[:3, :3].astype(np.float32), rays)
        self._block_from_world = world_from_blocks[:, :3, :3].astype(np.float32).transpose(0, 2, 1)
        self._from_blocks_m = (self._origin - world_from_blocks[:, :3, 3]).astype(np.float32)
        with np.errstate(divide="ignore", invalid="ignore"):
            to_ground = -self._origin[2] / self._rays[2]
        lands = (self._rays[2] < 0) & (to_ground >= 0) & (to_ground < far)
        self.length = np.where(lands, to_ground, np.float32(far))
        x_m, y_m = (self._origin[i] + self._rays[i] * self.length for i in (0, 1))
        self.surface = ((FIRST_GROUND + roads.materials(x_m, y_m)) * lands).astype(np.uint16)
        self._windows: dict[int, RayWindow] = {}

    def add_blocks(
        self, windows: dict[int, RayWindow], nearest: Array, *, with_ego: bool
    ) -> "RayHits":
        """Intersects the rays with the world's blocks, and keeps each ray's nearest hit. `windows`
        gives the rays that could hit each block. `nearest` gives each block's least distance from
        the sensor, so that a block behind earlier hits can be skipped."""
        if not with_ego or self._is_inside_ego():
            windows = {b: window for b, window in windows.items() if not self.world.is_ego_block[b]}
        distances = nearest.tolist()
        for block in sorted(windows, key=distances.__getitem__):
            window = windows[block]
            length = self.length[window]
            if length.max() <= distances[block]:
                continue
            origin, rays = self._in_block(block, self._rays[(slice(None), *window)])
            enter, leave = ray_spans(origin, rays, self.world.half_size_m[block])
            hit = (enter <= leave) & (enter > 0) & (enter < length)
            if np.count_nonzero(hit):
                self.length[window] = np.where(hit, enter, length)
                self.surface[window] = np.where(hit, FIRST_BLOCK + block, self.surface[window])
                self._windows[block] = window
        return self

    @cached_property
    def tags(self) -> Array:
        return _surface_tables(self.world)[0].take(self.surface)

    def reflectivity(self) -> Array:
        """Returns the reflectivity of the surface that each ray hit."""
        return _surface_tables(self.world)[1].take(self.surface)

    def by_body(self, values: Array) -> Array:
        """Looks up, for each ray, the row of `values` for the body that it hit. `values` has a row
        for each of `all_bodies`, and a ray that hit no body gets zero."""
        nothing = np.zeros((FIRST_BLOCK, *values.shape[1:]), values.dtype)
        return np.concatenate([nothing, values[self.world.body_of_block]]).take(
            self.surface, axis=0
        )

    def faces(self) -> Iterator[Faces]:
        for block, window in self._windows.items():
            mask = self.surface[window] == FIRST_BLOCK + block
            origin, rays = self._in_block(block, np.array([r[window][mask] for r in self._rays]))
            points_m = origin[:, None] + rays * self.length[window][mask]
            x, y, z = abs(points_m) - self.world.half_size_m[block, :, None].astype(np.float32)
            axis = np.where(z > np.maximum(x, y), np.uint8(2), y > x)
            yield Faces(block, window, mask, rays, points_m, axis)

    def incidence_cosines(self) -> Array:
        """Returns the cosine of each ray's angle of incidence. The rays must have unit length."""
        cosines: Array = abs(self._rays[2])
        for face in self.faces():
            patch = cosines[face.window]
            patch[face.mask] = abs(np.take_along_axis(face.rays, face.axis[None], axis=0)[0])
            cosines[face.window] = patch
        return cosines

    def _is_inside_ego(self) -> bool:
        """Says whether the sensor is mounted inside the ego's bodywork. If so, it sees through
        it."""
        own = self.world.is_ego_block
        in_blocks_m = np.linalg.inv(self.sensor_from_blocks[own])[:, :3, 3]
        return bool((abs(in_blocks_m) <= self.world.half_size_m[own] + 1e-3).all(axis=1).any())

    def _in_block(self, block: int, world_rays: Array) -> tuple[Array, Array]:
        pose, rotation = self.world_from_blocks[block], self._block_from_world[block]
        origin = rotation @ self._from_blocks_m[block]
        unturned = pose[0, 0] == pose[1, 1] == 1
        return origin, world_rays if unturned else _rotated(rotation, world_rays)


class RayCaster:
    """Casts the rays of any sensor into the world as it is at one time."""

    def __init__(self, world: World, time_s: float) -> None:
        self._world, self._time_s = world, time_s

    @cached_property
    def _world_from_blocks(self) -> Array:
        return self._world.world_from_blocks(self._time_s)

    def cast_camera(
        self, world_from_camera: Array, camera: Pinhole, far_m: float, *, with_ego: bool = False
    ) -> RayHits:
        """Casts one ray for each pixel. Each reaches 1 m forward, so the length of a hit is its
        depth along the optical axis."""
        right, down = camera.ray_slopes()
        rays = np.array(np.broadcast_arrays(np.float32(1), right, -down[:, None]))
        hits = RayHits(self._world, self._world_from_blocks, world_from_camera, rays, far_m)
        points = corners(hits.sensor_from_blocks, self._world.half_size_m)
        optical = points[..., [1, 2, 0]] * (1, -1, 1)
        windows = pixel_windows(camera, optical)
        return hits.add_blocks(dict(windows), optical[..., 2].min(axis=1), with_ego=with_ego)

    def cast_beams(
        self,
        world_from_sensor: Array,
        azimuth: Array,
        elevation: Array,
        range_m: float,
        *,
        with_ego: bool,
    ) -> tuple[RayHits, Array]:
        """Casts a LiDAR's or radar's rays, and returns the hits and the unit rays. Each column has
        one azimuth. The elevations are a column, which is the same at each azimuth, or a row.
        Angles are in radians."""
        level = np.cos(elevation)
        parts = np.broadcast_arrays(
            level * np.cos(azimuth), level * np.sin(azimuth), np.sin(elevation)
        )
        rays = np.array(parts, np.float32)
        hits = RayHits(self._world, self._world_from_blocks, world_from_sensor, rays, range_m)
        centres = hits.sensor_from_blocks[:, :3, 3]
        nearest_m = np.linalg.norm(centres, axis=1) - np.linalg.norm(
            self._world.half_size_m, axis=1
        )
        near = np.flatnonzero(nearest_m < range_m)
        points = corners(hits.sensor_from_blocks[near], self._world.half_size_m[near])
        bearing = np.arctan2(centres[near, 1], centres[near, 0])
        spread = _wrapped(np.arctan2(points[..., 1], points[..., 0]) - bearing[:, None])
        low, high = spread.min(axis=1) - _ROUNDING_RAD, spread.max(axis=1) + _ROUNDING_RAD
        # A block that surrounds the sensor can meet any ray.
        widths = np.where(high - low >= np.pi, 2 * np.pi, high - low)
        # Two turns of sorted azimuths hold each block's columns in one stretch.
        order = np.argsort(_wrapped(azimuth))
        turn = _wrapped(azimuth[order])
        turns = np.concatenate([turn, turn + 2 * np.pi])
        first, columns = _wrapped(bearing + low), np.tile(order, 2)
        starts, stops = np.searchsorted(turns, [first, first + widths]).tolist()
        tops, bottoms = _rows_that_can_meet(points, elevation)
        windows: dict[int, RayWindow] = {
            block: (slice(top, bottom), columns[start:stop])
            for block, top, bottom, start, stop in zip(
                near.tolist(), tops, bottoms, starts, stops, strict=True
            )
            if stop > start and bottom > top
        }
        return hits.add_blocks(windows, nearest_m, with_ego=with_ego), rays


def _rows_that_can_meet(corners_m: Array, elevation: Array) -> tuple[list[int], list[int]]:
    """Returns, for each block with these N x 8 x 3 corners around the sensor, the start and the
    stop of the rows of rays that pass neither over nor under it."""
    flat_m, heights_m = corners_m[..., 0] + 1j * corners_m[..., 1], corners_m[..., 2]
    middle_m = flat_m.mean(axis=1)
    radius_m = abs(flat_m - middle_m[:, None]).max(axis=1) + _GRAZING_M
    reach_m = np.array([np.maximum(abs(middle_m) - radius_m, 0), abs(middle_m) + radius_m])
    lowest = np.arctan2(heights_m.min(axis=1) - _GRAZING_M, reach_m).min(axis=0)
    highest = np.arctan2(heights_m.max(axis=1) + _GRAZING_M, reach_m).max(axis=0)
    # A ray that is tilted past the vertical comes down again.
    tilt = np.arcsin(np.sin(elevation))
    meets = (tilt.max(axis=1) >= lowest[:, None]) & (tilt.min(axis=1) <= highest[:, None])
    stops = (len(elevation) - meets[:, ::-1].argmax(axis=1)) * meets.any(axis=1)
    # BLAS rounds a single ray differently, so a window keeps two rows.
    starts = np.minimum(meets.argmax(axis=1), max(len(elevation) - 2, 0))
    return starts.tolist(), np.where(stops, np.maximum(stops, starts + 2), 0).tolist()


@lru_cache(1)
def _surface_tables(world: World) -> tuple[Array, Array]:
    """Returns the tag and the reflectivity of each surface that a ray can meet. Brighter paint
    returns more light, and road lines and signs are retroreflective."""
    tags = ("Sky", *roads.TAGS, *(block.tag for block in world.blocks))
    colours = ((0, 0, 0), *roads.COLOURS_BGR, *(block.colour_bgr for block in world.blocks))
    diffuse = np.interp(np.mean(colours, axis=1), (0, 255), _DIFFUSE_REFLECTIVITY)
    reflectivity = np.where(np.isin(tags, _RETROREFLECTIVE), 1, diffuse).astype(np.float32)
    return np.array([TAGS.index(tag) for tag in tags], np.uint8), reflectivity


def _rotated(rotation: Array, rays: Array) -> Array:
    """Rotates 3 x ... rays."""
    rotated: Array = np.dot(rotation, rays.reshape(3, -1))
    return rotated.reshape(rays.shape)


def _wrapped(angle_rad: Array) -> Array:
    return angle_rad - 2 * np.pi * np.rint(angle_rad / (2 * np.pi))
