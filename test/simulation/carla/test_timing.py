"""Worlds that we cannot hold back: a variable step, and one that another client ticks."""

import numpy as np
import pytest

from carla_sync.geometry.handedness import CarlaPose
from simulation.carla.runs import (
    ONE_TICK_AT_A_TIME,
    ROAD,
    TIMEOUT_S,
    WARM_UP,
    another_client,
    empty_town,
    ros_position,
    state_of,
    straight,
)
from simulation.carla.server import blueprints
from simulation.carla.server.episode import Settings
from support.recordings import cloud, stamp, triple
from support.rigs import sensor

SHORT_SETUP = "sys.modules['carla_sync.simulation.carla.simulator']._SETUP_TIMEOUT_S = 0"
LOST = (28, 29, 30)
LIDAR = sensor("lidar", sweep="raw")


def assert_gaps_are_counted(run):
    bag, (ego, *_) = run.complete(), run.spawned("vehicle.")
    ticks = [run.tick_of(ns) for ns in bag.stamps("odometry")]
    assert sorted({*range(ticks[0], ticks[-1])} - {*ticks}) == list(LOST)
    assert run.left_out("odometry") == {"not_delivered": len(LOST)}
    assert run.left_out("lidar")["not_delivered"] in (2, 3)
    for odometry in bag["odometry"]:
        place = triple(odometry.pose.pose.position)
        assert place == pytest.approx(ros_position(ego, stamp(odometry)), abs=1e-3)
    for message in bag["lidar"]:  # the lowest ring meets the road all round, once
        points = cloud(message)
        ring = points[points["ring"] == 15]
        assert len(ring) == pytest.approx(360, abs=4)
        sectors, _ = np.histogram(np.arctan2(ring["y"], ring["x"]), 8, (-np.pi, np.pi))
        assert sectors == pytest.approx(45, abs=3)


@pytest.mark.parametrize("release", ["0.9.15", "0.9.16"])
def test_a_variable_step_keeps_true_stamps_and_counts_gaps(serve, collect, release):
    server = serve(release, ROAD, loses=LOST)
    before = state_of(server)
    run = collect(server, LIDAR, sensor("imu"), timing="variable", walkers=2, duration=1.6)
    assert_gaps_are_counted(run)
    assert len(set(np.diff(run.bag.stamps("odometry")) // 10**6)) > 3
    assert min(server.api.steered[actor.id] for actor in run.spawned(("vehicle.", "walker."))) > 5
    assert state_of(server) == before


@pytest.mark.parametrize("release", ["0.9.15", "0.9.16"])
def test_following_changes_nothing_but_our_sensors_and_counts_gaps(serve, collect, release):
    server = serve(release, ROAD, loses=LOST)
    with another_client(server, role_name="ego"):
        before = state_of(server)
        sensors = (LIDAR, sensor("imu"), sensor("depth", {"sensor_tick": 0.1}))
        run = collect(server, *sensors, timing="follow", role_name="ego", duration=1.6)
        assert state_of(server) == before
    assert_gaps_are_counted(run)
    assert run.left_out("imu") == {"not_delivered": len(LOST)}
    assert len(run.bag["imu"]) == 32 - len(LOST)
    assert run.left_out("depth/image")["not_delivered"] in (1, 2)
    assert server.episode.id == 1
    assert ("can label an image with a later frame" in run.stderr) == (release == "0.9.15")


def test_following_waits_through_a_map_load_and_ends_with_the_vehicle(serve, collect):
    server = serve(scene=ROAD)
    with another_client(server, loads_a_map=True, leaves_at=35):
        run = collect(server, sensor("lidar"), timing="follow", duration=60)
    assert (run.code, run.bag.sidecar["status"]) == (0, "interrupted"), run.stderr
    assert "vehicle was removed" in run.bag.sidecar["reason"]
    assert run.tick_of(run.bag.stamps("odometry")[-1]) == 35


def test_following_shows_the_other_clients_walkers_to_the_lidar(serve, collect):
    """Its AI has turned one's collisions off, and does so to the other during the run."""
    server = serve("0.9.15", empty_town(straight(0, 5, 0)))
    episode = server.episode

    def spawn(name, *place):
        return episode.spawn(blueprints.description(episode.profile, name), *place)

    def start(walker):
        walker.stops_rays, now_s = False, episode.time_s
        walker.motion = lambda t: walker.spawned_at._replace(x=6 + 0.5 * (t - now_s))

    def start_the_second(_pid):
        server.wait_for_tick(WARM_UP)
        with server.lock:
            start(walkers[1])

    with server.lock:
        walkers = [spawn("walker.pedestrian.0001", CarlaPose(6, y_m, 0.9)) for y_m in (2, 8)]
        for walker in walkers:
            spawn("controller.ai.walker", CarlaPose(), walker.id)
        start(walkers[0])
    with another_client(server):
        keys = {"timing": "follow", "duration": 3, "meanwhile": start_the_second}
        bag = collect(server, sensor("semantic_lidar"), **keys).complete()
    first, last = (set(cloud(bag["semantic_lidar"][n])["object_id"]) for n in (0, -1))
    assert walkers[0].id in first and {walker.id for walker in walkers} <= last
    assert not any(walker.stops_rays for walker in walkers), "as they were found"


def test_a_vehicle_that_was_there_when_a_layer_loaded_is_no_parked_car(serve, collect):
    server = serve(scene=ROAD)
    with another_client(server):
        with server.lock:
            server.episode.register_objects()
        bag = collect(server, LIDAR, timing="follow", duration=0.2).complete()
    assert [message.detections for message in bag["objects"]] == [[], []]


def test_following_names_the_roles_that_it_found(serve, collect):
    server = serve(scene=ROAD)
    with another_client(server, role_name="ego"):
        run = collect(server, sensor("imu"), timing="follow", timeout_s=TIMEOUT_S, code=SHORT_SETUP)
    assert "role name hero" in run.error
    assert "(found: ego)" in run.error
    assert not run.folder.exists()


def test_following_a_world_that_nobody_ticks(serve, collect):
    server = serve()
    server.episode.settings = Settings(synchronous=True, fixed_delta=[True, 0.05])
    run = collect(server, sensor("imu"), timing="follow", timeout_s=TIMEOUT_S, code=SHORT_SETUP)
    assert "Nothing ticked" in run.error


def test_a_second_ticking_client_ends_a_fixed_run(serve, collect):
    server = serve(scene=ROAD)

    def tick_too(_pid):
        server.wait_for_tick(WARM_UP + 4)
        server.cue()

    run = collect(server, sensor("imu"), autopilot=False, duration=600, meanwhile=tick_too)
    assert (run.code, run.bag.sidecar["status"]) == (1, "failed")
    assert "Another client ticked" in run.error


HOLD_EACH_FRAME = """
import time
from carla_sync.recording.writer import Recording
add = Recording.add
def slowly(recording, message):
    if message.topic == "/tf":
        time.sleep(0.2)
        print(time.monotonic())
    add(recording, message)
Recording.add = slowly
"""


def test_the_server_works_up_to_two_ticks_ahead_and_the_bytes_stay_the_same(serve, collect):
    """On 0.9.15 a tick that began before the last image was in would mislabel that image."""
    sensors = (sensor("lidar"), sensor("depth", rate_hz=20), sensor("imu"))
    ahead, serial = (
        collect(serve("0.9.15", image_delay_s=0.03), *sensors, traffic_density=0.3, code=code)
        for code in (HOLD_EACH_FRAME, ONE_TICK_AT_A_TIME)
    )
    began_s = np.array([ahead.server.busy_s[WARM_UP + n][0] for n in range(1, 11)])
    written_s = map(float, ahead.stdout.splitlines()[:10])
    leads = [(began_s < time_s).sum() - n for n, time_s in enumerate(written_s, 1)]
    assert max(leads) in (1, 2)
    files = [[path.read_bytes() for path in run.folder.glob("*.mcap")] for run in (ahead, serial)]
    assert len(ahead.complete()["depth/image"]) == 10
    assert files[0] == files[1]
