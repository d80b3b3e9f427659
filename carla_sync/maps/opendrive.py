"""Turns OpenDRIVE into a vector map.

The parsers on PyPI are either unmaintained or do not install everywhere that we do.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
import shapely
from scipy.spatial import cKDTree

from carla_sync.errors import BadInputError
from carla_sync.geometry.transforms import Array
from carla_sync.maps.roads import Road, Section, number
from carla_sync.maps.vector_map import (
    JUNCTION,
    Feature,
    Lane,
    Shape,
    VectorMap,
    features_of,
    parts_of,
)

# Lane types, in lower case: those with traffic in one direction, and all that are road surface.
_DRIVING = {"driving", "entry", "exit", "onramp", "offramp", "connectingramp", "sliplane", "bus"}
_TRAFFIC = {*_DRIVING, "bidirectional"}
_PAVED = {*_TRAFFIC, "parking", "shoulder", "stop", "biking", "restricted"}
_UNPAINTED = {"none", "curb", "grass", "edge"}
# This maps a signal's type, in the German catalogue that CARLA uses, to its kind of stop line.
_STOPS = {"1000001": "traffic_light", "206": "stop_sign", "205": "yield"}
# Roads that are meant to meet may be this far apart.
_SEAM_M = 0.1
# A hole in the road that has no kerb is road too if it is smaller than an island, or if it is in a
# junction and no further from a pavement or a crossing than a gutter is wide.
_LEAST_ISLAND_M2, _LARGEST_CORNER_M2, _GUTTER_M = 30.0, 200.0, 1.5
_START, _END = "start", "end"


class _LaneKey(NamedTuple):
    road: str
    section: int
    lane: int

    def __str__(self) -> str:
        return f"{self.road}/{self.section}/{self.lane}"


def read_opendrive(text: str) -> VectorMap:
    """Parses OpenDRIVE text into a vector map. It keeps OpenDRIVE's axes, which are those of the
    `map` frame."""
    with _reading(text) as root:
        every = (Road(element) for element in root.iterfind("road"))
        roads = {road.id: road for road in every if road.sections}
        if not roads:
            raise ValueError("it has no road with lanes")
        features = [
            *_areas(roads.values()),
            *_dividers(roads.values()),
            *(light for road in roads.values() for light in _traffic_lights(road)),
            *_stop_lines(root, roads.values()),
        ]
        return VectorMap(_lanes(root, roads), features, hashlib.sha256(text.encode()).hexdigest())


def read_road_lines(text: str, centre_m: Array, reach_m: float) -> dict[str, list[Array]]:
    """Returns the lane edges, crossing outlines and stop lines, each N x 3, of the roads within
    `reach_m` of `centre_m`. Lanes in junctions overlap, so they are left out."""

    def is_near(piece: Element) -> bool:
        start_m = number(piece, "x"), number(piece, "y")
        return math.dist(start_m, centre_m) <= reach_m + number(piece, "length")

    with _reading(text) as root:
        near = (r for r in root.iterfind("road") if any(map(is_near, r.iterfind("*/geometry"))))
        roads = list(map(Road, near))
        lanes = _lanes_of((road for road in roads if not road.is_in_junction), _TRAFFIC)
        edges = {
            (section, lane): section.edges[lane]
            for key, _, section in lanes
            for lane in (key.lane, key.lane - int(np.sign(key.lane)))
        }
        outlines = (outline for road in roads for outline in _crossing_outlines(road))
        return {
            "lanes": list(edges.values()),
            "crossings": [np.vstack([outline, outline[0]]) for outline in outlines],
            "stop_lines": [np.array(line.shape.coords) for line in _stop_lines(root, roads)],
        }


@contextmanager
def _reading(text: str) -> Iterator[Element]:
    """Yields the root element of OpenDRIVE text, and turns any error from parsing it, or from the
    `with` block's use of it, into a BadInputError."""
    try:
        yield ElementTree.fromstring(text)
    except (ElementTree.ParseError, ValueError, shapely.errors.GEOSException) as error:
        raise BadInputError(f"Cannot read the OpenDRIVE map: {error}.") from None


def joined_lines(lines: Sequence[Array]) -> Shape:
    """Joins the N x 3 lines whose ends meet."""
    if not lines:
        return shapely.MultiLineString()
    ends = np.array([line[[0, -1]] for line in lines]).reshape(-1, 3)
    nearby = cKDTree(ends).query_ball_point(ends, _SEAM_M)
    shared = ends[[min(numbers) for numbers in nearby]].reshape(-1, 2, 3)
    snapped = [
        shapely.linestrings(np.vstack([first, line[1:-1], last]))
        for line, (first, last) in zip(lines, shared, strict=True)
        if len(line) > 2 or (first != last).any()
    ]
    return shapely.line_merge(shapely.MultiLineString(snapped))


def road_features(drivable: Shape, junctions: Shape) -> list[Feature]:
    """Returns the `drivable_area` polygons, and the same area cut into `road_segment` polygons for
    the junctions and the roads between them. The segments overlap a little, so that code that
    unites them finds no gaps."""
    return [
        *features_of("drivable_area", drivable),
        *features_of("road_segment", drivable & _grown(junctions, 2 * _SEAM_M), JUNCTION),
        *features_of("road_segment", drivable - _grown(junctions, _SEAM_M)),
    ]


def _lanes_of(roads: Iterable[Road], types: set[str]) -> Iterator[tuple[_LaneKey, Road, Section]]:
    for road in roads:
        for index, section in enumerate(road.sections):
            for lane in section.lanes:
                if _type_of(road, section, lane) in types:
                    yield _LaneKey(road.id, index, lane), road, section


def _type_of(road: Road, section: Section, lane: int) -> str:
    """Returns a lane's OpenDRIVE type. A lane of type `none` between paved lanes becomes
    `restricted`, because CARLA's towns mark closed lanes that way. In a junction such a lane may be
    a traffic island, so it stays `none`."""
    own = section.type_of(lane)
    if own == "none" and not road.is_in_junction:
        typed = [other for other in section.lanes if other and section.type_of(other) != "none"]
        left = min((other for other in typed if other > lane), default=0)
        right = max((other for other in typed if other < lane), default=0)
        if {section.type_of(left), section.type_of(right)} <= _PAVED:
            return "restricted"
    return own


def _lanes(root: Element, roads: Mapping[str, Road]) -> dict[str, Lane]:
    found = {key: section for key, _, section in _lanes_of(roads.values(), _DRIVING)}
    exits = {key: _END if roads[key.road].runs_forwards(key.lane) else _START for key in found}
    before, after = defaultdict(set), defaultdict(set)
    for contact in (*_lane_contacts(roads), *_junction_contacts(root, roads)):
        for (one, own_end), (other, others_end) in (contact, contact[::-1]):
            if exits.get(one) == own_end and exits.get(other, others_end) != others_end:
                after[one].add(str(other))
                before[other].add(str(one))
    lanes = {}
    for key, section in found.items():
        inner, outer = section.inner_edge(key.lane), section.edges[key.lane]
        step = 1 if exits[key] == _END else -1
        left, right = (inner, outer)[:: -step * int(np.sign(key.lane))]
        lines = np.array([(inner + outer) / 2, left, right])[:, ::step]
        lines.flags.writeable = False  # every frame of every run in this town shares them
        links = tuple(sorted(before[key])), tuple(sorted(after[key]))
        lanes[str(key)] = Lane(lines[0], lines[1], lines[2], roads[key.road].is_in_junction, *links)
    return lanes


# The ends of two lanes that touch.
_Contact = tuple[tuple[_LaneKey, str], tuple[_LaneKey, str]]


def _end_of(road: Road, lane: float, end: str) -> tuple[_LaneKey, str]:
    return _LaneKey(road.id, 0 if end == _START else len(road.sections) - 1, int(lane)), end


def _lane_contacts(roads: Mapping[str, Road]) -> Iterator[_Contact]:
    ways = ("predecessor", -1, _START, _END), ("successor", 1, _END, _START)
    for (key, road, section), way in product(_lanes_of(roads.values(), _DRIVING), ways):
        name, step, end, facing = way
        onward = road.element.find(f"link/{name}[@elementType='road']")
        for link in section.lanes[key.lane].iterfind(f"link/{name}"):
            lane = int(number(link, "id"))
            if 0 <= key.section + step < len(road.sections):
                yield (key, end), (_LaneKey(road.id, key.section + step, lane), facing)
            elif onward is not None and (other := roads.get(onward.get("elementId", ""))):
                yield (key, end), _end_of(other, lane, onward.get("contactPoint", facing))


def _junction_contacts(root: Element, roads: Mapping[str, Road]) -> Iterator[_Contact]:
    for connection in root.iterfind("junction/connection"):
        incoming = roads.get(connection.get("incomingRoad", ""))
        onward = roads.get(connection.get("connectingRoad") or connection.get("linkedRoad", ""))
        if incoming and onward:
            # The file does not say which end comes in, but the traffic's direction fits only one.
            for link, end in product(connection.iterfind("laneLink"), (_START, _END)):
                yield (
                    _end_of(incoming, number(link, "from"), end),
                    _end_of(onward, number(link, "to"), connection.get("contactPoint", _START)),
                )


def _areas(roads: Collection[Road]) -> list[Feature]:
    paved, walkways = _surface(roads, _PAVED), _surface(roads, {"sidewalk", "walking"})
    junctions = _surface([road for road in roads if road.is_in_junction], _PAVED)
    crossings = [feature for road in roads for feature in _crossings(road)]
    walked = shapely.GeometryCollection([walkways, *(feature.shape for feature in crossings)])
    gaps = list(_gaps(roads, paved, junctions, shapely.STRtree(parts_of(walked, "walkway"))))
    junctions = shapely.union_all([junctions, *(g for g in gaps if g.intersects(junctions))])
    return [
        *road_features(shapely.union_all([paved, *gaps]), junctions),
        *features_of("walkway", walkways),
        *features_of("carpark_area", _surface(roads, {"parking"})),
        *crossings,
    ]


def _gaps(
    roads: Collection[Road], paved: Shape, junctions: Shape, walked: shapely.STRtree
) -> Iterator[Shape]:
    """Finds the holes in the road surface that should be filled, as they are not traffic islands.
    OpenDRIVE has no surface between the lanes of a junction, nor between those and the gutters at
    its corners."""
    raised = _surface(roads, {"sidewalk", "walking", "median"})
    kerbs = shapely.MultiLineString(
        [
            section.between(edge, from_m, to_m)[:, :2]
            for road in roads
            for section in road.sections
            for lane, edge in section.edges.items()
            for mark, from_m, to_m in section.marks(lane)
            if mark == "curb"
        ]
    )
    shapely.prepare(junctions)
    for ring in (ring for part in parts_of(paved, "drivable_area") for ring in part.interiors):
        hole = shapely.Polygon(ring)
        if hole.area > _LARGEST_CORNER_M2 or (hole & raised).area > hole.area / 2:
            continue
        near = _grown(hole, _GUTTER_M)
        is_corner = junctions.intersects(near) and len(walked.query(near, "intersects"))
        is_kerbed = (kerbs & _grown(hole, 2 * _SEAM_M)).length > hole.length / 2
        if not is_kerbed and (is_corner or hole.area < _LEAST_ISLAND_M2):
            yield hole


def _surface(roads: Iterable[Road], types: set[str]) -> Shape:
    """Unites the lanes of these types, and closes the seams between them."""
    outlines = (
        np.vstack([section.inner_edge(key.lane), section.edges[key.lane][::-1]])[:, :2]
        for key, _, section in _lanes_of(roads, types)
    )
    # An edge crosses itself on the inside of a bend that is tighter than the road is wide.
    pieces = [shapely.make_valid(shapely.polygons(outline)) for outline in outlines]
    united = shapely.union_all(parts_of(shapely.GeometryCollection(pieces), "drivable_area"))
    return _grown(_grown(united, _SEAM_M), -_SEAM_M).simplify(0.002)


def _grown(shape: Shape, by_m: float) -> Shape:
    return shape.buffer(by_m, join_style="mitre", mitre_limit=2)


def _crossings(road: Road) -> Iterator[Feature]:
    for outline in _crossing_outlines(road):
        yield from features_of("ped_crossing", shapely.make_valid(shapely.Polygon(outline[:, :2])))


def _crossing_outlines(road: Road) -> Iterator[Array]:
    for thing in road.element.iterfind("objects/object"):
        # Some of CARLA's towns give their crossings no type, and only a name.
        name = thing.get("name", "").lower()
        if thing.get("type") == "crosswalk" or ("crosswalk" in name and "stopline" not in name):
            outline = _outline(road, thing)
            if len(outline) > 2:
                yield outline


def _outline(road: Road, thing: Element) -> Array:
    """Gives an <object>'s corners as N x 3."""
    if corners := thing.findall(".//cornerRoad"):
        s_m, left_m = np.array([(number(c, "s"), number(c, "t")) for c in corners]).T
        return road.points(s_m, left_m)
    local_m = np.array([complex(number(c, "u"), number(c, "v")) for c in thing.iter("cornerLocal")])
    if not len(local_m):
        half_m = complex(number(thing, "length", 0), number(thing, "width", 0)) / 2
        local_m = np.array([half_m, -half_m.conjugate(), -half_m, half_m.conjugate()])
    s_m, left_m = np.array([[number(thing, "s")], [number(thing, "t")]])
    position_m, heading = road.reference_line(s_m)
    local_m = 1j * left_m + local_m * np.exp(1j * number(thing, "hdg", 0))
    corners_m = position_m + local_m * np.exp(1j * heading)
    heights_m = road.points(s_m, left_m)[:, 2].repeat(len(corners_m))
    return np.column_stack([corners_m.real, corners_m.imag, heights_m])


def _dividers(roads: Iterable[Road]) -> Iterator[Feature]:
    """Finds the painted lines that have traffic on both sides."""
    lines: dict[str, list[Array]] = {"road_divider": [], "lane_divider": []}
    for section in (section for road in roads for section in road.sections):
        for lane, edge in section.edges.items():
            beside = (lane, lane + int(np.sign(lane))) if lane else (1, -1)
            types = set(map(section.type_of, beside))
            if types <= _TRAFFIC:
                lines["lane_divider" if lane and types <= _DRIVING else "road_divider"] += [
                    section.between(edge, from_m, to_m)
                    for mark, from_m, to_m in section.marks(lane)
                    if mark not in _UNPAINTED
                ]
    for layer, found in lines.items():
        yield from features_of(layer, joined_lines(found))


def _traffic_lights(road: Road) -> Iterator[Feature]:
    """Yields a one-metre line from each traffic light, pointing towards the traffic that it
    controls."""
    for signal in road.element.iterfind("signals/signal"):
        if _STOPS.get(signal.get("type", "")) != "traffic_light":
            continue
        s_m = np.array([number(signal, "s")])
        if (pole := signal.find("positionInertial")) is not None:
            start_m = np.array([number(pole, axis) for axis in "xyz"])
        else:
            start_m = road.points(s_m, np.array([number(signal, "t", 0)]))[0]
            start_m[2] += number(signal, "zOffset", 0)
        heading = road.reference_line(s_m)[1][0] + np.pi * (signal.get("orientation") != "-")
        line = shapely.linestrings(
            [start_m, start_m + np.array([np.cos(heading), np.sin(heading), 0])]
        )
        yield Feature("traffic_light", line, signals=(signal.get("id", ""),))


def _stop_lines(root: Element, roads: Iterable[Road]) -> Iterator[Feature]:
    """Yields the stop lines across the lanes that each signal governs."""
    kinds = {s.get("id"): _STOPS.get(s.get("type", "")) for s in root.iterfind("road/*/signal")}
    lines = defaultdict[str, list[tuple[str, Array]]](list)
    for road in roads:
        for signal in road.element.iterfind("signals/*"):
            if kind := kinds.get(signal.get("id")):
                lines[kind] += [
                    (signal.get("id", ""), line) for line in _lines_across(road, signal)
                ]
    for kind, found in lines.items():
        # The lanes that fan out into a junction all start at one line.
        middles = np.array([line.mean(axis=0) for _, line in found]).reshape(-1, 3)
        nearby = cKDTree(middles).query_ball_point(middles, 1.0) if found else []
        distinct = [found[index][1] for index, others in enumerate(nearby) if index == min(others)]
        index = shapely.STRtree(shapely.points(middles))
        for line in parts_of(joined_lines(distinct), "stop_line"):
            signals = {found[near][0] for near in index.query(line.buffer(1.0), "contains")}
            yield Feature("stop_line", line, kind, tuple(sorted(signals)))


def _lines_across(road: Road, signal: Element) -> Iterator[Array]:
    s_m, facing = number(signal, "s"), signal.get("orientation")
    ranges = [sorted(number(v, n) for n in ("fromLane", "toLane")) for v in signal.iter("validity")]
    for key, _, section in _lanes_of([road], _DRIVING):
        forwards = road.runs_forwards(key.lane)
        if ranges:
            governs = any(low <= key.lane <= high for low, high in ranges)
        else:
            governs = facing != ("-" if forwards else "+")
        # As in CARLA, traffic waits before a junction, and not at a signal within it.
        at_m = s_m
        if road.is_in_junction:
            at_m = road.sections[0].s_m[0] if forwards else road.sections[-1].s_m[-1]
        if governs and key.section == road.section_at(at_m):
            edges = section.inner_edge(key.lane), section.edges[key.lane]
            yield np.array([section.between(edge, at_m, at_m)[0] for edge in edges])
