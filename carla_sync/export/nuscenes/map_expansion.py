"""Writes nuScenes' map expansion: the vector maps that the devkit's NuScenesMap opens."""

import json
import math
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely

from carla_sync.export.nuscenes.tables import TableRow, token
from carla_sync.files.output import write_new
from carla_sync.geometry.transforms import Array
from carla_sync.maps.vector_map import JUNCTION, Feature, Lane, Shape, VectorMap, parts_of

# The devkit knows no other names, and trainers open all four.
LOCATIONS = (
    "boston-seaport",
    "singapore-onenorth",
    "singapore-hollandvillage",
    "singapore-queenstown",
)
_TABLES = (
    "node", "line", "polygon", "drivable_area", "road_segment", "road_block", "lane",
    "lane_connector", "ped_crossing", "walkway", "stop_line", "carpark_area", "road_divider",
    "lane_divider", "traffic_light",
)  # fmt: skip
# Towns that share a file are too far apart for a trainer to see one from the other.
_GAP_M = 500.0
_LEAST_CANVAS_M = 100.0
# nuScenes' stop lines are areas.
_STOP_LINE_WIDTH_M = 0.5
_DECIMALS = 3


class Placement(NamedTuple):
    """Says which map file holds a town, and which point of the town is that file's origin."""

    location: str
    origin_m: Array


class MapExpansion:
    """Assigns towns to map files. The nuScenes devkit accepts only four map names, so a fifth or
    later town shares a file with an earlier one, at a large offset."""

    def __init__(self) -> None:
        self._files = [_MapFile(location) for location in LOCATIONS]
        self._placements: dict[str, Placement] = {}

    def place(self, town: VectorMap, origin_m: Array) -> Placement:
        """Adds a town to a map file unless it is already in one, and returns that file and the
        town's origin. The first town in a file keeps `origin_m`, and later ones are moved clear of
        it."""
        if town.digest not in self._placements:
            file = min(self._files, key=lambda file: (bool(file.towns), file.end_m[0]))
            low_m, high_m = _bounds_m(town)
            if file.towns:
                origin_m = np.array([low_m[0] - file.end_m[0] - _GAP_M, low_m[1], 0]).round()
            file.add(town, origin_m[:2])
            file.end_m = np.maximum(file.end_m, high_m - origin_m[:2])
            self._placements[town.digest] = Placement(file.location, origin_m)
        return self._placements[town.digest]

    def write(self, folder: Path) -> None:
        """Writes a map file for each of the four nuScenes locations that trainers open, unless no
        bag had a map."""
        for file in self._files if self._placements else ():
            write_new(folder / "maps" / "expansion" / f"{file.location}.json", file.json_bytes())


class _MapFile:
    def __init__(self, location: str) -> None:
        self.location, self.towns = location, 0
        # The greatest x and y in the file.
        self.end_m: Array = np.full(2, _LEAST_CANVAS_M)
        self._tables: dict[str, list[TableRow]] = {name: [] for name in _TABLES}
        self._by_lane: dict[str, dict[str, Any]] = {"arcline_path_3": {}, "connectivity": {}}
        # A town has too many nodes to hash each one.
        prefix = token(location)[:20]
        self._tokens = (f"{prefix}{number:012x}" for number in count())

    def add(self, town: VectorMap, origin_m: Array) -> None:
        self.towns += 1
        lights: dict[str, str] = {}
        # Stop lines refer to the lights, so those come first.
        for feature in sorted(town.features, key=lambda feature: feature.layer != "traffic_light"):
            moved = shapely.transform(feature.shape, lambda xy_m: xy_m - origin_m)
            if feature.layer == "traffic_light":
                lights[feature.signals[0]] = self._add_light(moved, feature.shape.coords[0][2])
            else:
                self._add_feature(feature._replace(shape=moved), lights)
        tokens = {lane_id: next(self._tokens) for lane_id in town.lanes}
        for lane_id, lane in town.lanes.items():
            self._add_lane(tokens[lane_id], lane, origin_m)
            self._by_lane["connectivity"][tokens[lane_id]] = {
                "incoming": [tokens[other] for other in lane.predecessors],
                "outgoing": [tokens[other] for other in lane.successors],
            }

    def json_bytes(self) -> bytes:
        header = {"version": "1.3", "canvas_edge": np.ceil(self.end_m).tolist()}
        return json.dumps(header | self._tables | self._by_lane, allow_nan=False).encode()

    def _add(self, table: str, **fields: object) -> str:
        own = next(self._tokens)
        self._tables[table].append({"token": own, **fields})
        return own

    def _add_light(self, line: Shape, z_m: float) -> str:
        (x_m, y_m), (ahead_x_m, ahead_y_m) = shapely.get_coordinates(line).tolist()
        yaw = math.atan2(ahead_y_m - y_m, ahead_x_m - x_m)
        return self._add(
            "traffic_light",
            line_token=self._line(line),
            traffic_light_type="VERTICAL",
            from_road_block_token="",
            items=[],
            pose={"tx": x_m, "ty": y_m, "tz": z_m, "rx": 0.0, "ry": 0.0, "rz": yaw},
        )

    def _add_feature(self, feature: Feature, lights: Mapping[str, str]) -> None:
        layer, shape, kind, signals = feature
        if layer.endswith("divider"):
            self._add(layer, line_token=self._line(shape))
            return
        fields: TableRow = {}
        if layer == "stop_line":
            shape = shape.buffer(_STOP_LINE_WIDTH_M / 2, cap_style="flat", join_style="mitre")
            references: TableRow = {
                "ped_crossing_tokens": [],
                "traffic_light_tokens": [lights[s] for s in signals if s in lights],
            }
            fields = {"stop_line_type": kind.upper(), **references}
        elif layer == "road_segment":
            fields = {"is_intersection": kind == JUNCTION}
        for polygon in map(self._polygon, _rounded(shape)):
            if layer == "drivable_area":
                self._add(layer, polygon_tokens=[polygon])
            else:
                self._add(layer, polygon_token=polygon, **fields)

    def _add_lane(self, own: str, lane: Lane, origin_m: Array) -> None:
        centre_m = lane.centre[:, :2] - origin_m
        # A lane with no width or length still needs a polygon, since others connect through it.
        parts = _rounded(shapely.make_valid(shapely.polygons(lane.outline - origin_m)))
        parts = parts or _rounded(shapely.linestrings(centre_m).buffer(0.01))
        record: TableRow = {"token": own}
        record["polygon_token"] = self._polygon(max(parts, key=lambda part: part.area))
        if not lane.is_in_junction:
            dividers = ("left_lane_divider_segments", "right_lane_divider_segments")
            record |= {"lane_type": "CAR"} | {name: [] for name in dividers}
        self._tables["lane_connector" if lane.is_in_junction else "lane"].append(record)
        self._by_lane["arcline_path_3"][own] = _straight_pieces(centre_m)

    def _line(self, line: Shape) -> str:
        return self._add("line", node_tokens=self._nodes(shapely.get_coordinates(line)))

    def _polygon(self, polygon: Shape) -> str:
        exterior, *holes = (
            self._nodes(shapely.get_coordinates(ring)[:-1]) for ring in shapely.get_rings(polygon)
        )
        inner = [{"node_tokens": hole} for hole in holes]
        return self._add("polygon", exterior_node_tokens=exterior, holes=inner)

    def _nodes(self, points_m: Array) -> list[str]:
        points = zip(points_m.round(_DECIMALS).tolist(), self._tokens, strict=False)
        nodes = [{"token": own, "x": x, "y": y} for (x, y), own in points]
        self._tables["node"] += nodes
        return [node["token"] for node in nodes]


def _bounds_m(town: VectorMap) -> Array:
    """Returns a town's minimum x and y, and then its maximum x and y."""
    points_m = shapely.get_coordinates([feature.shape for feature in town.features])
    points_m = points_m if len(points_m) else np.zeros((1, 2))
    return np.array([points_m.min(axis=0), points_m.max(axis=0)])


def _rounded(area: Shape) -> list[Shape]:
    """Rounds to millimetres and keeps polygons valid, since training code skips invalid ones."""
    return parts_of(shapely.set_precision(area, 10**-_DECIMALS), "drivable_area")


def _straight_pieces(centre_m: Array) -> list[TableRow]:
    """Converts a centre line into nuScenes' arc-line-arc segments, with empty arcs."""
    steps_m = np.diff(centre_m, axis=0)
    yaws = np.arctan2(steps_m[:, 1], steps_m[:, 0])
    starts, ends = (
        np.column_stack([xy_m, yaws]).round(6) for xy_m in (centre_m[:-1], centre_m[1:])
    )
    lengths_m = np.hypot(*steps_m.T).round(6).clip(min=10**-_DECIMALS)
    return [
        {
            "start_pose": start,
            "end_pose": end,
            "shape": "LSL",
            "radius": 1000.0,
            "segment_length": [0.0, length_m, 0.0],
        }
        for start, end, length_m in zip(
            starts.tolist(), ends.tolist(), lengths_m.tolist(), strict=True
        )
    ]
