"""A run removes no other client's actors unless it is told to."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from carla_sync.geometry.handedness import CarlaPose
from carla_sync.simulation.carla import ownership
from simulation.carla.runs import WARM_UP, state_of
from simulation.carla.server import blueprints
from simulation.carla.server.episode import Settings
from support.rigs import sensor, write_rig

SYNCHRONOUS = Settings(synchronous=True, fixed_delta=[True, 0.05])


def spawn(server, name, parent=None, **attributes):
    with server.lock:
        episode = server.episode
        wanted = blueprints.description(episode.profile, name, **attributes)
        return episode.spawn(wanted, CarlaPose(200 + 5 * len(episode.actors)), parent and parent.id)


@pytest.mark.parametrize(("release", "reload"), [("0.9.15", True), ("0.9.16", False)])
def test_a_resting_clients_actors_stay_unless_the_rig_takes_over(serve, collect, release, reload):
    """Its world sends no snapshot that would show them, and must not be ticked for one."""
    server = serve(release)
    with server.lock:
        server.episode.settings = SYNCHRONOUS
    spawn(server, "sensor.other.imu", spawn(server, "vehicle.audi.tt", role_name="hero"))
    before = state_of(server), server.episode.frame
    run = collect(server, sensor("imu"), reload=reload)
    assert run.code == 1 and not run.folder.exists()
    assert "(1 vehicle, 1 sensor)" in run.error and "scenario.take_over" in run.error
    assert (state_of(server), server.episode.frame) == before
    collect(server, sensor("imu"), reload=reload, take_over=True, duration=0.1).complete()
    assert not server.episode.actors


@pytest.mark.parametrize(("timing", "reload"), [("fixed", False), ("variable", True)])
def test_what_our_killed_run_left_does_not_count(serve, client, collect, tmp_path, timing, reload):
    server = serve()

    def kill(pid):
        server.wait_for_tick(WARM_UP + 2)
        os.kill(pid, signal.SIGKILL)

    keys = {"timing": timing, "traffic_density": 0.2, "walkers": 1, "warmup_ticks": WARM_UP}
    rig = write_rig(tmp_path / "killed.yaml", sensor("imu"), duration=600, **keys)
    address = ["--host", "127.0.0.1", "--port", server.port]
    client.run("0.9.16", ["collect", rig, "-o", tmp_path / "killed", *address], meanwhile=kill)
    assert len(server.episode.actors) == 7

    stranger = spawn(server, "walker.pedestrian.0001")
    assert "(1 walker)" in collect(server, sensor("imu"), reload=reload).error
    with server.lock:
        server.episode.destroy(stranger.id)
    collect(server, sensor("imu"), reload=reload, duration=0.1).complete()
    assert not server.episode.actors


def marker_of_a_run(until_closed):
    run = SimpleNamespace(on_close=lambda step, **_: until_closed.callback(step))
    return ownership.marker_role(run)


@pytest.mark.parametrize("where", ["paused here", "paused elsewhere", "running elsewhere"])
def test_a_run_of_ours_that_is_alive_counts(serve, collect, where):
    server = serve()
    with ExitStack() as alive:
        marker = marker_of_a_run(alive) if "here" in where.split() else "carla_sync run other 1"
        spawn(server, "sensor.other.gnss", spawn(server, "vehicle.audi.tt"), role_name=marker)
        if where.startswith("paused"):
            server.episode.settings = SYNCHRONOUS
        error = collect(server, sensor("imu")).error
    assert "Another client has actors" in error
    assert "a carla_sync run" in error and "scenario.take_over" in error
    assert len(server.episode.actors) == 2


def test_a_run_here_has_ended_only_once_its_socket_is_closed():
    with ExitStack() as alive:
        marker = marker_of_a_run(alive)
        assert not ownership.has_ended(marker)
    assert ownership.has_ended(marker)


def test_a_container_with_our_host_name_does_not_take_our_live_run_for_ended():
    container = ["unshare", "--net", "--map-root-user"]
    if subprocess.run([*container, "true"], check=False).returncode:
        pytest.skip("needs network namespaces")
    with ExitStack() as alive:
        ask = f"import {ownership.__name__} as t; print(t.has_ended({marker_of_a_run(alive)!r}))"
        assert subprocess.check_output([*container, sys.executable, "-c", ask]) == b"False\n"
