"""Writes the ring road as OpenDRIVE 1.5, whose axes are those of the `map` frame."""

import math
from functools import cache
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np

from carla_sync.simulation.builtin.roads import (
    KERB_M,
    LANE_M,
    MAP_NAME,
    PAVEMENT_END_M,
    RING,
    ZEBRA_AT_M,
    ZEBRA_WIDTH_M,
    markings_at,
    stop_line_m,
)
from carla_sync.simulation.builtin.signals import LIGHT_IDS, traffic_lights
from carla_sync.simulation.protocol import EARTH_RADIUS_M, RawFix

# A straight and a bend on each side.
_ROADS = 8
# Each bend is written as this many spirals, whose ends then meet to a millimetre.
_SPIRALS = 16
# From the centre line outwards: each lane's type, and its outer edge.
_LANES = (("driving", LANE_M), ("parking", KERB_M), ("sidewalk", PAVEMENT_END_M))


@cache
def opendrive(origin: RawFix) -> str:
    root = Element("OpenDRIVE")
    header = _add(root, "header", revMajor=1, revMinor=5, name=MAP_NAME)
    _add(header, "geoReference").text = (
        f"+proj=tmerc +lat_0={origin.latitude_deg} +lon_0={origin.longitude_deg} "
        f"+R={EARTH_RADIUS_M} +units=m"
    )
    start_m = -RING.straight_m / 2
    for index in range(_ROADS):
        is_bend = index % 2 == 1
        length_m = RING.corner_m if is_bend else RING.straight_m
        road = _add(root, "road", name="ring", length=length_m, id=index + 1, junction=-1)
        link = _add(road, "link")
        for name, step, end in (("predecessor", -1, "end"), ("successor", 1, "start")):
            other = (index + step) % _ROADS + 1
            _add(link, name, elementType="road", elementId=other, contactPoint=end)
        _add(road, "type", s=0, type="town")
        _add_plan_view(road, start_m, length_m, is_bend=is_bend)
        _add(_add(road, "elevationProfile"), "elevation", s=0, a=0, b=0, c=0, d=0)
        _add_lanes(road, markings_at(start_m + length_m / 2), is_bend=is_bend)
        if 0 < ZEBRA_AT_M - start_m < length_m:
            _add_crossing(road, start_m)
        start_m += length_m
    indent(root)
    return tostring(root, "unicode", xml_declaration=False)


def _add_plan_view(road: Element, start_m: float, length_m: float, *, is_bend: bool) -> None:
    view, pieces = _add(road, "planView"), _SPIRALS if is_bend else 1
    piece_m = length_m / pieces
    for s_m in (np.arange(pieces) * piece_m).tolist():
        pose = RING.pose(start_m + s_m)
        place = {"x": pose.x, "y": -pose.y, "hdg": -math.radians(pose.yaw)}
        geometry = _add(view, "geometry", s=s_m, **place, length=piece_m)
        if is_bend:
            first, last = RING.curvature(s_m), RING.curvature(s_m + piece_m)
            _add(geometry, "spiral", curvStart=first, curvEnd=last)
        else:
            _add(geometry, "line")


def _add_lanes(road: Element, markings: dict[float, str], *, is_bend: bool) -> None:
    lanes = _add(road, "lanes")
    _add(lanes, "laneOffset", s=0, a=0, b=0, c=0, d=0)
    section = _add(lanes, "laneSection", s=0)
    sides = {
        sign: _add(section, name) for sign, name in ((1, "left"), (0, "center"), (-1, "right"))
    }
    count = 1 if is_bend else len(_LANES)
    for lane_id in range(count, -count - 1, -1):
        kind, edge_m = _LANES[abs(lane_id) - 1] if lane_id else ("none", 0.0)
        lane = _add(sides[int(np.sign(lane_id))], "lane", id=lane_id, type=kind, level="false")
        if kind == "driving":
            link = _add(lane, "link")
            _add(link, "predecessor", id=lane_id)
            _add(link, "successor", id=lane_id)
        if lane_id:
            inner_m = _LANES[abs(lane_id) - 2][1] if abs(lane_id) > 1 else 0.0
            _add(lane, "width", sOffset=0, a=edge_m - inner_m, b=0, c=0, d=0)
        marking = markings.get(edge_m, "None").lower()
        _add(lane, "roadMark", sOffset=0, type=marking, weight="standard", color="standard")


def _add_crossing(road: Element, start_m: float) -> None:
    """Adds the zebra crossing and its traffic lights to a road. A signal's `s` is that of its stop
    line, and its pole stands at `positionInertial`."""
    place = {"s": ZEBRA_AT_M - start_m, "t": 0, "zOffset": 0, "hdg": 0, "orientation": "none"}
    zebra = _add(_add(road, "objects"), "object", id=1, type="crosswalk", name="zebra", **place)
    outline = _add(zebra, "outline")
    for ahead, left in ((1, 1), (-1, 1), (-1, -1), (1, -1), (1, 1)):
        _add(outline, "cornerLocal", u=ahead * ZEBRA_WIDTH_M / 2, v=left * KERB_M, z=0, height=0)
    signals = _add(road, "signals")
    kind = {"dynamic": "yes", "country": "OpenDRIVE", "type": 1000001, "subtype": -1}
    for way, light in zip(LIGHT_IDS, traffic_lights(0), strict=True):
        place = {"s": stop_line_m(way) - start_m, "t": -way * KERB_M, "zOffset": 0}
        signal = _add(signals, "signal", id=light.id, **kind, **place, orientation="+-"[way < 0])
        _add(signal, "validity", fromLane=-way, toLane=-way)
        x_m, y_m, *_, yaw_deg = light.pose
        _add(signal, "positionInertial", x=x_m, y=-y_m, z=0, hdg=math.radians(180 - yaw_deg))


def _add(parent: Element, tag: str, **attributes: object) -> Element:
    texts = {
        name: str(round(value, 9) + 0.0 if isinstance(value, float) else value)
        for name, value in attributes.items()
    }
    return SubElement(parent, tag, texts)
