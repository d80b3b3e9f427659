"""Map, weather, and traffic under the client's real traffic manager and walker AI."""

import ast
import math

import numpy as np
import pytest

from carla_sync.geometry.handedness import CarlaPose
from carla_sync.simulation.builtin.world import Body, standing
from simulation.carla.runs import TIMEOUT_S, WARM_UP, empty_town, state_of, straight
from simulation.carla.server.actors import CAR
from support.recordings import triple
from support.rigs import sensor

_LOW_BEAM = 2
# On the inner lane of the map's ring.
ON_THE_RING = empty_town(straight(0, 32.25, 5))


def population(run):
    return [(a.name, a.attributes, a.spawned_at) for a in run.spawned(("vehicle.", "walker."))]


@pytest.mark.parametrize("release", ["0.9.15", "0.9.16"])
def test_the_rigs_map_weather_traffic_and_walkers_are_in_force(serve, collect, release):
    server, during = serve(release), {}

    def measure_and_look(measure=server.episode.measure):
        measure()
        if server.episode.ticks == WARM_UP:
            during.update(weather=server.api.weather, settings=server.episode.settings)

    server.episode.measure = measure_and_look
    run = collect(
        server,
        sensor("lidar"),
        map="Town05",
        weather={"precipitation": 80, "sun_altitude_angle": -10},
        traffic_density=0.4,
        walkers=3,
        vehicle="vehicle.tesla.model3",
    )
    sidecar = run.complete().sidecar
    assert server.api.map == sidecar["map"] == "Town05"
    assert (during["weather"][1], during["weather"][5]) == (80, -10)
    assert sidecar["weather"]["precipitation"] == 80
    assert (during["settings"].synchronous, during["settings"].fixed_delta) == (True, [True, 0.05])

    vehicles, walkers = run.spawned("vehicle."), run.spawned("walker.")
    assert (vehicles[0].name, vehicles[0].attributes["role_name"]) == (
        "vehicle.tesla.model3",
        "hero",
    )
    assert (len(vehicles), len(walkers)) == (5, 3)
    assert (sidecar["traffic_density"], sidecar["vehicles"], sidecar["walkers"]) == (0.4, 4, 3)
    assert min(server.api.steered[actor.id] for actor in vehicles + walkers) >= 10
    assert all(math.dist(w.motion(0)[:2], w.spawned_at[:2]) > 0.2 for w in walkers)
    classes = {
        int(b.id): b.results[0].hypothesis.class_id for b in run.bag["objects"][0].detections
    }
    assert [classes[walker.id] for walker in walkers] == ["person"] * 3
    assert vehicles[0].id not in classes
    assert all(-26 <= walker.spawned_at.y <= -23 for walker in walkers), "on Town05's pavement"
    assert all(vehicle.lights & _LOW_BEAM for vehicle in vehicles)


def test_a_large_map_is_waited_for_with_its_traffic_near_and_its_parked_cars_in_place(
    serve, collect
):
    routes = [straight(3000 + 10 * n, -2000, 0) for n in range(1000)]
    parked = Body(CAR, standing(CarlaPose(3020, -2005)))
    town = empty_town(*routes, parked=[parked], local_origin_m=(4000, -2000, 0))
    server = serve("0.9.15", town, tiles_load_s=TIMEOUT_S + 1)
    keys = {"spawn_point": 1, "traffic_density": 0.01, "timeout_s": TIMEOUT_S, "duration": 0.1}
    run = collect(server, sensor("lidar"), **keys)
    boxes, (ego, *traffic) = run.complete()["objects"][0].detections, run.spawned("vehicle.")
    assert ego.spawned_at.x == 3010
    assert len(traffic) == 4 and max(car.spawned_at.x for car in traffic) < 7000
    (box,) = (box for box in boxes if int(box.id) >= 2**23)
    assert triple(box.bbox.center.position) == pytest.approx((3020.1, 2005, 0.8), abs=0.01)
    assert "large map's parked cars" in run.stderr


def test_a_server_that_crashes_on_loading_is_told_why_and_works_without(serve, collect):
    soon = "sys.modules['carla_sync.simulation.carla.settings']._LOAD_TIMEOUT_S = 0"
    run = collect(serve(crashes_on_load=True), sensor("imu"), timeout_s=TIMEOUT_S, code=soon)
    assert "-quality-level=Low" in run.error and "scenario.reload" in run.error
    server = serve(crashes_on_load=True)
    before = state_of(server)
    run = collect(server, sensor("imu"), map="Town10HD_Opt", reload=False, walkers=1)
    assert len(run.complete()["imu"]) == 10
    assert state_of(server) == before


SHOW_THE_PATH = """
set_path = carla.TrafficManager.set_path
def show(manager, ego, path):
    print([(round(place.x, 2), round(place.y, 2)) for place in path])
    set_path(manager, ego, path)
carla.TrafficManager.set_path = show
"""


def test_the_traffic_manager_holds_the_target_speed_and_gets_the_route(serve, collect):
    """The car goes 5 m/s whatever it is told, so the pedals show which side the target is on."""
    for speed_m_s, speeds_up in ((4, False), (6, True)):
        keys = {"target_speed": speed_m_s, "route": [[31, 0], [0, -37]], "code": SHOW_THE_PATH}
        run = collect(serve(scene=ON_THE_RING), sensor("imu"), **keys)
        run.complete()
        throttle, _, brake, *_ = run.spawned("vehicle.")[0].controls[WARM_UP + 2]
        assert (throttle > 0, brake > 0) == (speeds_up, not speeds_up)
        path = ast.literal_eval(run.stdout.splitlines()[0])
        assert np.array(path) == pytest.approx(np.array([(32.25, 0), (0, -35.75)]), abs=0.1)


SHOW_LANE_CHANGES = """
allow = carla.TrafficManager.auto_lane_change
def show(manager, ego, is_allowed):
    print(is_allowed)
    allow(manager, ego, is_allowed)
carla.TrafficManager.auto_lane_change = show
"""


def test_a_route_turns_lane_changes_off_and_the_missed_places_are_recorded(serve, collect):
    """The car drives from x = 1.5 m to 4 m, whatever its route."""
    keys = {"route": [[0, -33], [8, 31], [33, 0]], "code": SHOW_LANE_CHANGES}
    run = collect(serve(scene=ON_THE_RING), sensor("imu"), **keys)
    assert run.complete().sidecar["route_places_missed"] == [0, 2]
    assert run.stdout.startswith("False\n")


def test_the_ego_starts_at_a_given_pose_clear_of_the_road(serve, collect):
    start = {"x": 3, "y": 33, "yaw": 170}
    run = collect(serve(), sensor("imu"), spawn_point=start, autopilot=False, duration=0.1)
    assert triple(run.complete()["odometry"][0].pose.pose.position) == pytest.approx((3, -33, 0.5))
    assert run.spawned("vehicle.")[0].spawned_at.yaw == 170


def test_a_seed_repeats_the_population(serve, collect):
    first, again, other = (
        population(
            collect(serve(), sensor("imu"), seed=seed, traffic_density=0.5, walkers=4, duration=0.1)
        )
        for seed in (1, 1, 2)
    )
    assert first == again
    assert first[:6] != other[:6]
    assert [place for *_, place in first[6:]] != [place for *_, place in other[6:]]


def test_the_sidecar_gives_no_weather_where_the_server_has_it_disabled(serve, collect):
    run = collect(serve("0.10.0"), sensor("imu"), weather="HardRainNight", autopilot=False)
    assert run.complete().sidecar["weather"] is None
    assert "did not apply the rig's weather" in run.stderr


def test_weather_that_the_client_lacks_is_refused_before_the_map_is_loaded(serve, collect):
    server = serve("0.9.13")
    as_on_that_client = "del carla.WeatherParameters.DustStorm"
    run = collect(server, sensor("imu"), weather="DustStorm", code=as_on_that_client)
    assert (run.code, server.episode.id) == (2, 1)
    assert "CARLA 0.9.13 has no DustStorm" in run.error


def test_every_weather_preset_that_a_rig_may_name_exists(client):
    code = """
from carla_sync.rig.weather import PRESETS, RANGES
print([name for name in (*PRESETS, *RANGES) if not hasattr(carla.WeatherParameters, name)])
"""
    for release in ("0.9.15", "0.9.16"):
        assert client.run(release, code=code).stdout == "[]\n"


@pytest.mark.parametrize(
    ("sensors", "scenario", "named"),
    [
        ([], {"map": "Town5"}, "Town05"),
        ([], {"vehicle": "vehicle.tesla.model_3"}, "vehicle.tesla.model3"),
        ([sensor("rgb", {"vignette_intensity": 0.2})], {}, "no attribute vignette_intensity"),
        ([], {"spawn_point": 10}, "spawn points 0 to 9, not 10"),
        ([], {"route": [[0, 34], [0, -90]]}, "[0, -90] in scenario.route is 54 m from"),
        ([], {"map": "Town05", "reload": False}, "has Town10HD_Opt loaded, not Town05"),
        ([], {"map": "Town12", "role_name": "car"}, "put hero in scenario.role_name"),
    ],
    ids=["map", "vehicle", "attribute", "spawn point", "route", "reload", "role"],
)
def test_what_the_server_lacks_is_refused_by_name(serve, collect, sensors, scenario, named):
    server = serve()
    before = state_of(server)
    run = collect(server, sensor("imu"), *sensors, **scenario)
    assert run.code == 2
    assert named in run.error
    assert not run.folder.exists()
    assert state_of(server) == before
