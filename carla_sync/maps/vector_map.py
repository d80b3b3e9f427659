"""Represents a road map as lanes, lines and areas, and crops and rasterises it around a vehicle."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import cv2
import numpy as np
import shapely

from carla_sync.errors import BadInputError
from carla_sync.geometry.transforms import Array, inverse, transform_points

# The layers have nuScenes' names. An area is a Polygon in x and y, and a line is a LineString
# that also has z.
AREAS = ("drivable_area", "road_segment", "ped_crossing", "walkway", "carpark_area")
LINES = ("road_divider", "lane_divider", "stop_line", "traffic_light")
# The classes of `VectorMap.masks`, in BEVFusion's order, and the layers that each one shows.
MASK_CLASSES = {
    "drivable_area": ("drivable_area",),
    "ped_crossing": ("ped_crossing",),
    "walkway": ("walkway",),
    "stop_line": ("stop_line",),
    "carpark_area": ("carpark_area",),
    "divider": ("road_divider", "lane_divider"),
}
JUNCTION = "junction"
_SUBPIXEL_BITS = 8

# A shapely geometry. That library has no type hints.
Shape = Any


@dataclass(frozen=True, eq=False)
class Lane:
    """Holds a stretch of one lane. Its centre line and its two edges are N x 3, and run in the
    direction of travel."""

    centre: Array
    left: Array
    right: Array
    is_in_junction: bool
    predecessors: tuple[str, ...] = ()
    successors: tuple[str, ...] = ()

    @property
    def outline(self) -> Array:
        """Returns the lane's polygon as 2N x 2 points, along the right edge and back along the
        left."""
        return np.vstack([self.right, self.left[::-1]])[:, :2]


class Feature(NamedTuple):
    """Holds one area or line of a map layer."""

    layer: str
    shape: Shape
    # A stop line is for a `traffic_light`, `stop_sign` or `yield`, and a road segment may be a
    # `junction`.
    kind: str = ""
    # OpenDRIVE's ids: a traffic light's own, or those of the signals that a stop line is for.
    signals: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class VectorMap:
    """Holds a map's lanes by id, and the features of all its layers, in metres."""

    lanes: Mapping[str, Lane]
    features: Sequence[Feature]
    # This is a hash of the OpenDRIVE text, so it is the same for all runs in one town.
    digest: str

    def layer(self, name: str) -> list[Shape]:
        """Lists the polygons or lines of one layer."""
        if name not in (*AREAS, *LINES):
            raise BadInputError(f"A map has no {name}; choose from {', '.join(AREAS + LINES)}.")
        return [feature.shape for feature in self.features if feature.layer == name]

    def around(self, world_from_ego: Array, range_m: float) -> "VectorMap":
        """Cuts out a square around a vehicle, in its frame. A lane that reaches into the square
        stays whole. Areas have no height, so they are taken to lie in the vehicle's own plane."""
        if not 0 < range_m < np.inf:
            raise BadInputError(f"The map's range is {range_m} m; give a positive number.")
        axes, position_m = world_from_ego[:2, :2], world_from_ego[:2, 3]
        corners_m = range_m * np.array([(1, 1), (1, -1), (-1, -1), (-1, 1)]) @ axes.T + position_m
        square = shapely.multipoints(corners_m).convex_hull
        ego_from_world, onto_plane = inverse(world_from_ego), np.linalg.pinv(axes).T

        def moved(points_m: Array) -> Array:
            if points_m.shape[1] == 3:
                return transform_points(ego_from_world, points_m)
            return (points_m - position_m) @ onto_plane

        features = []
        for number in sorted(self._feature_index.query(square)):
            feature = self.features[number]
            for part in parts_of(feature.shape & square, feature.layer):
                part = shapely.transform(part, moved, include_z=feature.layer in LINES)
                features.append(feature._replace(shape=part))
        ids, lanes = list(self.lanes), {}
        for number in sorted(self._lane_index.query(square, "intersects")):
            lane = self.lanes[ids[number]]
            centre, left, right = map(moved, (lane.centre, lane.left, lane.right))
            lanes[ids[number]] = replace(lane, centre=centre, left=left, right=right)
        return VectorMap(lanes, features, self.digest)

    def masks(self, range_m: float, pixels_per_m: float) -> Array:
        """Draws MASK_CLASSES around the origin as 6 x N x N booleans, whose columns run along x and
        rows against y. A cell belongs to an area if its centre is inside that area, and lines are
        one cell wide."""
        if not (range_m > 0 and 1 <= 2 * range_m * pixels_per_m < np.inf):
            raise BadInputError("Give the masks a positive range and number of pixels per metre.")
        cells = round(2 * range_m * pixels_per_m)

        def in_cells(line: Shape) -> Array:
            return (shapely.get_coordinates(line) * (1, -1) + range_m) * pixels_per_m - 0.5

        masks = np.zeros((len(MASK_CLASSES), cells, cells), np.uint8)
        for mask, layers in zip(masks, MASK_CLASSES.values(), strict=True):
            shapes = [shape for name in layers for shape in self.layer(name)]
            if shapes and layers[0] in AREAS:
                mask[:] = _filled(
                    map(in_cells, shapely.get_rings(shapely.normalize(shapes))), cells
                )
            elif shapes:
                lines = [(in_cells(s) * 2**_SUBPIXEL_BITS).round().astype(np.int32) for s in shapes]
                cv2.polylines(mask, lines, False, (1,), shift=_SUBPIXEL_BITS)
        return masks.view(bool)

    @cached_property
    def _feature_index(self) -> shapely.STRtree:
        return shapely.STRtree([feature.shape for feature in self.features])

    @cached_property
    def _lane_index(self) -> shapely.STRtree:
        return shapely.STRtree([shapely.polygons(lane.outline) for lane in self.lanes.values()])


def parts_of(shape: Shape, layer: str) -> list[Shape]:
    """Splits the result of a geometric operation into the polygons or lines that suit a layer."""
    wanted = "LineString" if layer in LINES else "Polygon"
    parts = [shape] if shape.geom_type == wanted else shapely.get_parts(shapely.get_parts(shape))
    return [part for part in parts if part.geom_type == wanted and not part.is_empty]


def features_of(layer: str, shape: Shape, kind: str = "") -> list[Feature]:
    """Returns a map `Feature` for each polygon or line in a Shapely shape."""
    return [Feature(layer, part, kind) for part in parts_of(shape, layer)]


def _filled(rings: Iterable[Array], cells: int) -> Array:
    """Returns a mask of the grid cells whose centres lie inside these polygon outlines. OpenCV's
    fillPoly also fills the cells on the outline, which would widen every road by a cell."""
    edges = np.vstack([np.hstack([ring[:-1], ring[1:]]) for ring in rings])
    first, end = np.ceil(np.sort(edges[:, 1::2], axis=1)).clip(0, cells).astype(int).T
    counts = end - first
    # There is one entry for each row that an edge crosses.
    x0, y0, x1, y1 = np.repeat(edges, counts, axis=0).T
    rows = np.arange(counts.sum()) + np.repeat(end - counts.cumsum(), counts)
    columns = np.ceil(x0 + (rows - y0) * (x1 - x0) / (y1 - y0)).clip(0, cells).astype(int)
    windings = np.zeros((cells, cells + 1), np.int8)
    np.add.at(windings, (rows, columns), np.where(y1 > y0, 1, -1))
    return windings.cumsum(axis=1, dtype=np.int8)[:, :-1] != 0
