"""Map, weather, and traffic under the client's real traffic manager and walker AI."""

import math

import pytest

from simulation.carla.runs import WARM_UP, state_of
from support.rigs import sensor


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


def test_the_sidecar_gives_the_real_weather_when_the_server_ignores_the_rigs(serve, collect):
    run = collect(serve("0.10.0"), sensor("imu"), weather="HardRainNight", autopilot=False)
    assert run.complete().sidecar["weather"]["precipitation"] == 0
    assert "did not take the rig's weather" in run.stderr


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
    ],
    ids=["map", "vehicle", "attribute"],
)
def test_what_the_server_lacks_is_refused_by_name(serve, collect, sensors, scenario, named):
    server = serve()
    before = state_of(server)
    run = collect(server, sensor("imu"), *sensors, **scenario)
    assert run.code == 2
    assert named in run.error
    assert not run.folder.exists()
    assert state_of(server) == before
