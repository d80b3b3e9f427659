"""However a run starts or ends, the user learns why and the server is left as it was."""

import os
import signal
from dataclasses import replace

import pytest

from simulation.carla.runs import TIMEOUT_S, WARM_UP, state_of
from simulation.carla.server import Quirks
from simulation.carla.server.episode import Settings
from support.processes import wait_until
from support.rigs import sensor, write_rig

SENSORS = (sensor("lidar"), sensor("depth"), sensor("imu"))
BUSY = {"traffic_density": 0.2, "walkers": 2, "weather": "WetSunset"}


def assert_refused(run, *words):
    assert run.code == 1
    assert run.stderr == f"{run.error}\n"
    assert all(word in run.error for word in words)
    assert not run.folder.exists()


def assert_next_run_works(collect, server):
    server.episode.quirks = Quirks()
    assert len(collect(server, sensor("lidar"), duration=0.1).complete()["lidar"]) == 1


def with_unusual_settings(server):
    with server.lock:
        server.episode.settings = Settings(no_rendering=True, max_substeps=7, max_culling_m=80.0)
        server.api.weather = (55.0, *server.api.weather[1:])
    return state_of(server)


def test_no_server(serve, collect):
    server = serve()
    server.close()
    assert_refused(collect(server, *SENSORS), "No CARLA server", f"127.0.0.1:{server.port}")


def test_no_client_package(serve, collect):
    run = collect(serve(), *SENSORS, code="sys.modules['carla'] = None")
    assert_refused(run, "pip install carla")


@pytest.mark.parametrize(("ours", "theirs"), [("0.9.15", "0.9.16"), ("0.9.16", "0.9.15")])
def test_version_mismatch(serve, collect, ours, theirs):
    server = serve(ours)
    server.api.version = lambda: theirs
    assert_refused(collect(server, *SENSORS), f"is {theirs} but the client is {ours}")
    assert server.episode.id == 1  # the world was not reloaded


def test_a_source_build_is_tried_with_a_warning(serve, collect):
    server = serve()
    server.api.version = lambda: "3f9c2ab"
    run = collect(server, sensor("imu"), autopilot=False)
    assert run.complete().sidecar["carla_version"] == "3f9c2ab"
    assert "Cannot tell whether" in run.stderr


@pytest.mark.parametrize("release", ["0.9.15", "0.9.16"])
def test_success_restores_the_server(serve, collect, release):
    server = serve(release)
    before = with_unusual_settings(server)
    run = collect(server, *SENSORS, **BUSY, duration=0.2)
    run.complete()
    assert "Warning" not in run.stderr
    assert state_of(server) == before
    assert_next_run_works(collect, server)


def test_a_server_that_a_killed_run_left_synchronous_can_be_used(serve, collect):
    server = serve()
    server.episode.settings = Settings(synchronous=True, fixed_delta=[True, 0.1])
    before = state_of(server)
    assert_next_run_works(collect, server)
    assert state_of(server) == before


@pytest.mark.parametrize(
    ("first", "second"),
    [(signal.SIGINT, None), (signal.SIGINT, signal.SIGINT), (signal.SIGTERM, None)],
    ids=["SIGINT", "two SIGINTs", "SIGTERM"],
)
def test_a_signal_closes_the_bag_and_restores_the_server(serve, collect, first, second):
    server, repeated = serve(), []
    before, stop_traffic = with_unusual_settings(server), server.api.destroy_traffic_manager

    def interrupt(pid):
        def amid_the_clean_up(port):
            os.kill(pid, second)
            repeated.append(server.api.__dict__.pop("destroy_traffic_manager"))
            return stop_traffic(port)

        if second:
            server.api.destroy_traffic_manager = amid_the_clean_up
        server.wait_for_tick(WARM_UP + 7)  # it may be two ticks ahead of the bag
        os.kill(pid, first)

    run = collect(server, *SENSORS, **BUSY, duration=600, meanwhile=interrupt)
    assert (run.code, run.bag.sidecar["status"]) == (0, "interrupted")
    assert bool(repeated) == bool(second)
    assert len(run.bag["imu"]) == round(run.bag.sidecar["recording_duration_sec"] * 20) >= 4
    assert state_of(server) == before
    assert_next_run_works(collect, server)


def test_a_signal_during_the_warm_up_leaves_nothing_behind(serve, collect):
    server = serve()
    before = state_of(server)

    def interrupt(pid):
        server.wait_for_tick(3)
        os.kill(pid, signal.SIGINT)

    run = collect(server, *SENSORS, **BUSY, warmup_ticks=10_000, meanwhile=interrupt)
    assert "stopped on request" in run.error
    assert not run.folder.exists()
    assert state_of(server) == before


def test_a_sensor_that_goes_silent_is_named(serve, collect):
    server = serve(silent_from=WARM_UP + 5)
    before = with_unusual_settings(server)
    run = collect(server, *SENSORS, **BUSY, timeout_s=TIMEOUT_S)
    assert (run.code, run.bag.sidecar["status"]) == (1, "failed")
    assert "Sensor lidar sent nothing for frame" in run.error
    assert run.error == f"Error: {run.bag.sidecar['reason']}"
    assert (len(run.bag["imu"]), len(run.bag["lidar"])) == (4, 2)
    assert state_of(server) == before
    assert_next_run_works(collect, server)


def test_a_sensor_that_never_speaks_is_named(serve, collect):
    server = serve(silent_from=1)
    before = state_of(server)
    run = collect(server, *SENSORS, autopilot=False, timeout_s=TIMEOUT_S)
    assert_refused(run, "Sensor lidar sent nothing")
    assert state_of(server) == before


RUN_BEFORE = """
import threading
from pathlib import Path
from carla_sync.collect import collect
from carla_sync.rig.loading import load_rig
from carla_sync.simulation.backends import make_simulator
simulator = make_simulator("carla", "127.0.0.1", {port}, threading.Event())
print(collect(load_rig({rig!r}), simulator, Path({folder!r})).status)
"""


@pytest.mark.parametrize("dies_at", [None, WARM_UP + 3], ids=["success", "dead server"])
def test_a_second_run_in_one_process_works_or_says_why_not(serve, collect, tmp_path, dies_at):
    rig = write_rig(
        tmp_path / "first.yaml", sensor("imu"), warmup_ticks=WARM_UP, timeout_s=TIMEOUT_S
    )
    port = serve(dies_at=dies_at).port
    code = RUN_BEFORE.format(port=port, rig=str(rig), folder=str(tmp_path / "first"))
    run = collect(serve(), sensor("imu"), code=code, **BUSY)
    if dies_at:
        assert run.stdout == "failed\n"
        assert "a process of its own" in run.error
    else:
        assert run.stdout.startswith("complete\n")
        assert len(run.complete()["imu"]) == 10


@pytest.mark.parametrize(
    ("release", "fault", "timing"),
    [
        ("0.9.16", "dies_at", "fixed"),
        ("0.9.15", "hangs_at", "fixed"),
        ("0.9.15", "dies_at", "variable"),
        ("0.9.16", "hangs_at", "variable"),
    ],
)
def test_a_server_that_dies_leaves_a_closed_bag(serve, collect, tmp_path, release, fault, timing):
    """The traffic manager is in the middle of a call, and would abort the process."""
    server = serve(release)

    def fail_soon(_pid):
        # In variable timing the server's ticks say nothing of how far the recording is.
        wait_until(lambda: sum(path.stat().st_size for path in tmp_path.rglob("*.mcap")) > 400_000)
        with server.lock:
            soon = {fault: server.episode.ticks + 2}
            server.episode.quirks = replace(server.episode.quirks, **soon)

    run = collect(
        server,
        *SENSORS,
        **BUSY,
        timing=timing,
        timeout_s=TIMEOUT_S,
        duration=600,
        meanwhile=fail_soon,
    )
    assert (run.code, run.bag.sidecar["status"]) == (1, "failed")
    assert "CARLA" in run.error
    assert "was not restored" in run.stderr
    assert "Could not undo" not in run.stderr
    assert len(run.bag["lidar"]) >= 2


def test_a_traffic_manager_that_sticks_on_a_live_server_leaves_a_closed_bag(serve, collect):
    server = serve()

    def leave_a_step_unanswered(method, arguments, call=server.call):
        is_step = method == "apply_batch" and server.episode.ticks == WARM_UP + 3
        return None if is_step else call(method, arguments)

    server.call = leave_a_step_unanswered
    run = collect(server, sensor("imu"), timeout_s=TIMEOUT_S)
    assert (run.code, run.bag.sidecar["status"], len(run.bag["imu"])) == (1, "failed", 2)
    assert "was not restored" in run.stderr
