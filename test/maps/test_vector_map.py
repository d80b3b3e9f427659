import numpy as np
import pytest
import shapely

from carla_sync.errors import BadInputError
from carla_sync.maps.opendrive import read_opendrive
from carla_sync.maps.vector_map import Feature, VectorMap
from support.drives import pose
from support.towns import fork, lane, opendrive, road, section


def test_the_map_around_a_vehicle_is_cut_and_in_its_frame():
    nearby = read_opendrive(fork()).around(pose((20, -2, 0), (0, 0, 90)), 5)
    (divider,), (walkway,) = nearby.layer("road_divider"), nearby.layer("walkway")
    assert divider.bounds == pytest.approx((2, -5, 2, 5))
    assert walkway.bounds == pytest.approx((-4, -5, -2, 5))
    assert not nearby.layer("lane_divider") and list(nearby.lanes) == ["1/0/1", "1/0/-1"]
    assert nearby.lanes["1/0/-1"].centre.round(3).tolist() == [[0, 20, 0], [0, -30, 0]]


def test_a_square_within_one_lane_has_that_lane():
    assert list(read_opendrive(fork()).around(pose((20, -2, 0)), 1).lanes) == ["1/0/-1"]


def test_on_a_slope_lines_and_areas_both_lie_in_the_vehicles_plane():
    hill = '<elevationProfile><elevation s="0" b="0.75"/></elevationProfile>'
    text = opendrive(road(section(lane(1), lane(-1), mark="solid"), 40, more=hill))
    pitch_deg = -np.degrees(np.arctan(0.75))
    nearby = read_opendrive(text).around(pose((32, 0, 24), (0, pitch_deg, 0)), 20)
    (divider,), (area,) = nearby.layer("road_divider"), nearby.layer("drivable_area")
    assert np.array(divider.coords) == pytest.approx(np.array([(-20, 0, 0), (10, 0, 0)]), abs=1e-4)
    assert area.bounds == pytest.approx((-20, -4, 10, 4), abs=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_a_mask_has_the_cells_whose_centres_shapely_finds_inside(seed):
    rng = np.random.default_rng(seed)
    discs = shapely.buffer(shapely.points(rng.uniform(-12, 12, (6, 2))), rng.uniform(2, 7, 6))
    rings = [disc - disc.centroid.buffer(1.5) for disc in discs]
    rings[::2] = shapely.reverse(rings[::2])
    masks = VectorMap({}, [Feature("walkway", ring) for ring in rings], "").masks(10, 3)
    x, y = np.meshgrid(*np.outer((1, -1), (np.arange(60) + 0.5) / 3 - 10))
    assert (masks[2] == shapely.contains_xy(shapely.union_all(rings), x, y)).all()
    assert masks.dtype == bool and masks.sum() == masks[2].sum() > 100


def test_a_line_is_drawn_in_the_cells_that_it_crosses():
    masks = read_opendrive(fork()).around(pose((45.1, -1.1, 0)), 8).masks(8, 2)
    assert np.unique(masks[5].nonzero()[0]).tolist() == [5, 13]
    assert np.unique(masks[3].nonzero()[1]).tolist() == [25]


def test_far_from_any_road_the_map_is_empty():
    nearby = read_opendrive(fork()).around(pose((900, 0, 0)), 8)
    assert not nearby.lanes and not nearby.features and not nearby.masks(8, 2).any()


def test_bad_arguments_are_refused():
    town = read_opendrive(fork())
    with pytest.raises(BadInputError, match="choose from drivable_area"):
        town.layer("pavement")
    with pytest.raises(BadInputError, match="positive"):
        town.around(np.eye(4), float("nan"))
    with pytest.raises(BadInputError, match="positive"):
        town.masks(10, 0)
