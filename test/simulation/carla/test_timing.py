"""Worlds that we cannot hold back: a variable step, and one that another client ticks."""

import threading
from contextlib import contextmanager

import numpy as np
import pytest

from simulation.carla.runs import TIMEOUT_S, WARM_UP, empty_town, ros_position, state_of, straight
from simulation.carla.server import blueprints
from simulation.carla.server.episode import Settings
from support.recordings import cloud, stamp, triple
from support.rigs import sensor

ROAD = empty_town(straight(0, 5, 10))
LOST = (28, 29, 30)
LIDAR = sensor("lidar", sweep="raw")


@contextmanager
def another_client(server, role_name="hero", leaves_at=None, loads_a_map=False):
    """Like ScenarioRunner: it makes the world synchronous, spawns its vehicle and ticks."""
    episode, done = server.episode, threading.Event()
    wanted = blueprints.description(episode.profile, "vehicle.audi.tt", role_name=role_name)

    def spawn():
        vehicle = episode.spawn(wanted, ROAD.routes[0](0))
        vehicle.drive(episode.time_s)
        return vehicle

    def lead(vehicle):
        joined_ticks = 0
        while not done.wait(0.04):
            with server.lock:
                joined_ticks += server.has_clients
                if vehicle is None and joined_ticks == 10:
                    episode.restart()
                    vehicle = spawn()
                if episode.ticks == leaves_at:
                    for actor_id in list(episode.actors):
                        episode.destroy(actor_id)
                    episode.ticks += 1
            server.step()

    with server.lock:
        episode.settings = Settings(synchronous=True, fixed_delta=[True, 0.05])
        thread = threading.Thread(target=lead, args=[None if loads_a_map else spawn()])
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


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
        run = collect(server, sensor("imu"), timing="follow", timeout_s=TIMEOUT_S)
    assert "role name hero" in run.error
    assert "(found: ego)" in run.error
    assert not run.folder.exists()


def test_following_a_world_that_nobody_ticks(serve, collect):
    server = serve()
    server.episode.settings = Settings(synchronous=True, fixed_delta=[True, 0.05])
    assert (
        "Nothing ticked"
        in collect(server, sensor("imu"), timing="follow", timeout_s=TIMEOUT_S).error
    )


def test_a_second_ticking_client_ends_a_fixed_run(serve, collect):
    server = serve(scene=ROAD)

    def tick_too(_pid):
        server.wait_for_tick(WARM_UP + 4)
        server.cue()

    run = collect(server, sensor("imu"), autopilot=False, duration=600, meanwhile=tick_too)
    assert (run.code, run.bag.sidecar["status"]) == (1, "failed")
    assert "Another client ticked" in run.error
