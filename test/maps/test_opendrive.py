import math

import numpy as np
import pytest
import shapely
from scipy.special import fresnel

from carla_sync.errors import BadInputError
from carla_sync.maps.opendrive import read_opendrive, read_road_lines
from support.data import public_data
from support.towns import fork, lane, opendrive, road, section

ONE_LANE = section(lane(-1))
T = np.linspace(0, 1, 200)
# The arc length of y = x² / 100 from 0 to 50.
PARABOLA_M = 25 * (math.sqrt(2) + math.asinh(1))


def lanes_of(*roads):
    return read_opendrive(opendrive(*roads)).lanes


def clothoid():
    """Its curvature rises from 0 to 0.1 over 50 m."""
    scale_m = math.sqrt(math.pi * 500)
    sine, cosine = fresnel(50 * T / scale_m)
    return scale_m * (cosine + 1j * sine)


def cubic(u, v, unit):
    terms = f'aU="0" bU="{u}" cU="0" dU="0" aV="0" bV="0" cV="{v}" dV="0"'
    return f'<paramPoly3 {terms} pRange="{unit}"/>'


@pytest.mark.parametrize(
    ("curve", "length_m", "expected"),
    [
        ("<line/>", 50, 50 * T + 0j),
        ('<arc curvature="0.05"/>', 60, 20j - 20j * np.exp(3j * T)),
        ('<spiral curvStart="0" curvEnd="0.1"/>', 50, clothoid()),
        ('<poly3 a="0" b="0" c="0.01" d="0"/>', PARABOLA_M, 50 * T + 25j * T**2),
        (cubic(50, 25, "normalized"), PARABOLA_M, 50 * T + 25j * T**2),
        (cubic(50 / PARABOLA_M, 25 / PARABOLA_M**2, "arcLength"), PARABOLA_M, 50 * T + 25j * T**2),
    ],
)
def test_a_lane_follows_each_kind_of_curve(curve, length_m, expected):
    (found,) = lanes_of(road(ONE_LANE, length_m, curve, (3, -7, 2))).values()
    expected = 3 - 7j + expected * np.exp(2j)
    line = shapely.linestrings(expected.real, expected.imag)
    assert shapely.hausdorff_distance(shapely.linestrings(found.left), line) < 0.012
    assert shapely.distance(shapely.points(found.centre), line) == pytest.approx(2, abs=0.005)
    assert shapely.distance(shapely.points(found.right), line) == pytest.approx(4, abs=0.005)


def test_offsets_widths_and_heights_are_cubics_from_their_own_starts():
    lanes = '<laneOffset s="0" a="1"/><laneOffset s="30" a="1" b="0.1"/>'
    lanes += section(lane(-1, link='<successor id="-1"/>'))
    lanes += section(lane(-1, width='a="4" d="0.0001"'), s=20)
    hill = '<elevationProfile><elevation s="0" a="2" c="0.004"/></elevationProfile>'
    first, second = lanes_of(road(lanes, more=hill)).values()
    assert (first.successors, second.predecessors) == (("1/1/-1",), ("1/0/-1",))
    x = np.linspace(20, 50, 99)
    y, z = (np.interp(x, second.right[:, 0], axis) for axis in second.right.T[1:])
    assert y == pytest.approx(0.1 * (x - 30).clip(0) - 3 - 0.0001 * (x - 20) ** 3, abs=0.011)
    assert z == pytest.approx(2 + 0.004 * x**2, abs=0.011)


def test_a_banked_road_falls_to_the_right():
    bank = f'<lateralProfile><superelevation s="0" a="{math.asin(0.6)}"/></lateralProfile>'
    assert lanes_of(road(ONE_LANE, more=bank))["1/0/-1"].right[0] == pytest.approx((0, -3.2, -2.4))


@pytest.mark.parametrize(("rule", "forwards", "y_m"), [("RHT", -1, -2), ("LHT", 1, 2)])
def test_lanes_run_the_way_of_the_traffic(rule, forwards, y_m):
    lanes = lanes_of(road(section(lane(1), lane(-1)), rule=rule))
    ahead, back = lanes[f"1/0/{forwards}"], lanes[f"1/0/{-forwards}"]
    assert ahead.centre.round(3).tolist() == [[0, y_m, 0], [50, y_m, 0]]
    assert back.centre.round(3).tolist() == [[50, -y_m, 0], [0, -y_m, 0]]
    assert (ahead.left[0, 1], back.left[0, 1]) == (y_m + 2, -y_m - 2)


def test_lanes_connect_through_a_junction():
    lanes = read_opendrive(fork()).lanes
    assert {name: lane.successors for name, lane in lanes.items() if lane.successors} == {
        "1/0/-1": ("2/0/-1", "3/0/-1"),
        "2/0/-1": ("4/0/1",),
    }
    assert lanes["4/0/1"].predecessors == ("2/0/-1",)
    assert [name for name, lane in lanes.items() if lane.is_in_junction] == ["2/0/-1", "3/0/-1"]


def test_each_layer_of_a_junction_lies_where_it_was_put():
    town = read_opendrive(fork())
    expected = {
        "drivable_area": (0, -10, 100, 8),
        "walkway": (0, -6, 50, -4),
        "ped_crossing": (45.5, -4, 48.5, 8),
        "road_divider": (0, 0, 50, 0),
        "lane_divider": (0, 4, 50, 4),
        "stop_line": (50, -4, 50, 0),
    }
    for name, bounds in expected.items():
        (shape,) = town.layer(name)
        assert shape.bounds == pytest.approx(bounds, abs=0.01), name
    kinds = sorted(feature.kind for feature in town.features if feature.kind)
    assert kinds == ["junction", "traffic_light"]


def test_a_divider_is_one_line_for_as_long_as_it_is_painted():
    marks = enumerate(("solid", "broken", "none", "solid solid"))
    lanes = "".join(section(lane(1), lane(-1), s=10 * index, mark=mark) for index, mark in marks)
    lines = read_opendrive(opendrive(road(lanes))).layer("road_divider")
    assert sorted(np.round(line.bounds[::2], 3).tolist() for line in lines) == [[0, 20], [30, 50]]


@pytest.mark.parametrize(("middle", "areas_m2"), [("none", [600]), ("median", [200, 200])])
def test_a_closed_lane_is_road_and_a_median_is_not(middle, areas_m2):
    lanes = section(lane(-1), lane(-2, middle), lane(-3, "shoulder"), lane(-4, "none"))
    found = read_opendrive(opendrive(road(lanes))).layer("drivable_area")
    assert [area.area for area in found] == pytest.approx(areas_m2, abs=0.01)


@pytest.mark.parametrize(
    ("radius_m", "mark", "outside", "holes"),
    [
        (2, "none", "none", 0),
        (2, "curb", "none", 1),
        (5, "none", "none", 1),
        (5, "none", "sidewalk", 0),
        (5, "curb", "sidewalk", 1),
        (9, "none", "sidewalk", 1),
    ],
)
def test_a_hole_in_a_junction_is_road_unless_it_is_an_island(radius_m, mark, outside, holes):
    lanes = section(lane(-1, "shoulder", 'a="0.5"'), lane(-2, outside), mark=mark)
    circle = road(lanes, 2 * math.pi * radius_m, f'<arc curvature="{1 / radius_m}"/>', junction=7)
    (area,) = read_opendrive(opendrive(circle)).layer("drivable_area")
    assert len(area.interiors) == holes


@pytest.mark.parametrize(("facing", "y_m"), [("+", (-4, 0)), ("-", (0, 4)), ("none", (-4, 4))])
def test_a_sign_that_names_no_lanes_stops_those_that_it_faces(facing, y_m):
    sign = f'<signals><signal id="1" type="206" s="12" t="0" orientation="{facing}"/></signals>'
    town = read_opendrive(opendrive(road(section(lane(1), lane(-1)), more=sign)))
    ((_, line, kind, _),) = (feature for feature in town.features if feature.layer == "stop_line")
    assert kind == "stop_sign" and line.bounds == pytest.approx((12, y_m[0], 12, y_m[1]), abs=1e-4)


def test_town01_is_one_road_network_around_seven_blocks():
    town = read_opendrive(public_data("carla/Town01.xodr").read_text())
    (drivable,) = town.layer("drivable_area")
    assert len(drivable.interiors) == 7 and len(town.lanes) == 202
    assert sum(feature.kind == "junction" for feature in town.features) == 12
    for found in town.lanes.values():
        assert found.successors and found.predecessors
        assert drivable.contains(shapely.linestrings(found.centre))
        for other in found.successors:
            assert np.linalg.norm(town.lanes[other].centre[0] - found.centre[-1]) < 0.05


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (fork()[:900], "line"),
        ("<OpenDRIVE/>", "no road"),
        (opendrive(road(ONE_LANE, "nan")), "no finite length"),
        (opendrive(road(ONE_LANE, 1e12)), "impossible length"),
        (opendrive(road(ONE_LANE, curve="<spline/>")), "not a line"),
        (opendrive(road(section(lane(-2)))), "no lane -1"),
        (opendrive(road(ONE_LANE.replace("<width", "<border"))), "lanes with <border>"),
    ],
    ids=range(7),
)
def test_a_map_that_cannot_be_read_is_refused(text, cause):
    with pytest.raises(BadInputError, match=cause):
        read_opendrive(text)


def test_road_lines_have_each_edge_once_and_the_height_of_the_road():
    slope = '<elevationProfile><elevation s="0" a="10" b="0.1"/></elevationProfile><objects>'
    lines = read_road_lines(fork().replace("<objects>", slope), np.zeros(2), 100)
    first_road = sorted(line.round(3).tolist() for line in lines["lanes"] if line[0, 0] == 0)
    assert first_road == [[[0, y, 10], [50, y, 15]] for y in (-4, 0, 4, 8)]
    assert len(lines["lanes"]) == 4 + 2  # road 4 has one lane, and the junction's are left out
    (crossing,) = lines["crossings"]
    assert crossing.min(axis=0) == pytest.approx([45.5, -4, 14.7])
    assert crossing.max(axis=0) == pytest.approx([48.5, 8, 14.7])
    assert (crossing[0] == crossing[-1]).all()


def test_road_lines_keep_a_long_road_that_passes_by():
    assert len(read_road_lines(fork(), np.array([45, 0]), 10)["lanes"]) == 4
