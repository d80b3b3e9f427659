"""A campaign over test servers, with each run on the official client."""

import os
import signal
from pathlib import Path

import pytest

from simulation.carla import clients
from support import campaigns
from support.campaigns import assert_complete_exactly_once, files_of, finished, run, started
from support.processes import command
from support.rigs import sensor

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not clients.PYTHON, reason="needs the official CARLA client; run `make test-carla`"
    ),
]
QUIET = {"traffic_density": 0, "walkers": 0, "warmup_ticks": 6, "duration": 0.5}


@pytest.fixture
def campaign(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", os.fspath(Path(clients.CLIENTS, "0.9.16")))

    def arguments(servers, **matrix):
        addresses = [f"127.0.0.1:{server.port}" for server in servers]
        keys = {"servers": addresses, "scenario": QUIET, "matrix": matrix}
        file = campaigns.write_campaign(tmp_path, sensor("lidar"), **keys)
        return "campaign", file, "-o", tmp_path / "out", "--python", clients.PYTHON

    return arguments


def test_every_run_completes_once_though_a_server_and_the_campaign_die(serve, campaign, tmp_path):
    servers, folder = [serve(dies_at=10), serve(), serve()], tmp_path / "out"
    dead = f"127.0.0.1:{servers[0].port}"
    arguments = campaign(servers, map=["Town05", "Town10HD_Opt"], seed=[1, 2])
    python = campaigns.stalling_python(tmp_path, clients.PYTHON, "00001")
    with started(command(*arguments, "--python", python)) as process:
        campaigns.wait_for_attempts(folder, process, "00001", count=2)
    assert process.returncode == -signal.SIGKILL
    assert 0 < len(finished(folder)) < 4
    before = files_of(finished(folder))
    done = run(*arguments)
    assert done.returncode == 0, done.stderr
    runs = assert_complete_exactly_once(folder, 4)
    assert before.items() <= files_of(finished(folder)).items()
    assert [failure["server"] for entry in runs for failure in entry["failures"]] == [dead]
    assert dead not in [entry["server"] for entry in runs]
    assert list(campaigns.listing(folder)["set_aside"]) == [dead]
    assert any(folder.glob(f"attempts/{runs[0]['name']}/*/*.mcap"))
    assert not any(server.errors for server in servers[1:])


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ({"map": ["Town10HD_Opt", "Town5"]}, "map 'Town5'; did you mean Town05?"),
        (
            {"vehicle": ["vehicle.tesla.model3", "vehicle.tesla.modle3"]},
            "matrix.vehicle: no server",
        ),
    ],
)
def test_what_no_server_has_is_refused_before_the_first_run(
    serve, campaign, tmp_path, matrix, message
):
    done = run(*campaign([serve()], **matrix))
    assert done.returncode == 2 and message in done.stderr
    assert not (tmp_path / "out").exists()


def test_with_no_server_alive_nothing_is_made(serve, campaign, tmp_path):
    server = serve()
    server.close()
    done = run(*campaign([server], seed=[1]))
    assert done.returncode == 1 and "None of the servers can be used" in done.stderr
    assert not (tmp_path / "out").exists()
