"""Whole campaigns on the built-in simulator."""

import json
import signal
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest
from distributed import Client

from support import campaigns
from support.campaigns import assert_complete_exactly_once, files_of, finished, run, started
from support.processes import command, wait_until
from support.recordings import Recorded

MATRIX = {"weather": ["ClearNoon", "WetNoon"], "seed": [1, 2]}


@pytest.fixture(scope="module")
def resumed(tmp_path_factory, slow):
    """A campaign that was killed in the middle of its second run, and then run again."""
    home = tmp_path_factory.mktemp("campaign")
    file, folder = campaigns.write_campaign(home, matrix=MATRIX), home / "my runs; $x"
    python = campaigns.stalling_python(home, sys.executable, "00002")
    with started(command("campaign", file, "-o", folder, "--python", python)) as process:
        campaigns.wait_for_attempts(folder, process, "00002")
    assert process.returncode == -signal.SIGKILL
    before = files_of(finished(folder))
    campaigns.write_campaign(home, matrix=MATRIX, workers=2)
    return file, folder, before, run("campaign", file, "-o", folder)


def test_a_killed_campaign_resumes_and_leaves_finished_runs_alone(resumed):
    _, folder, before, done = resumed
    assert done.returncode == 0, done.stderr
    assert_complete_exactly_once(folder, 4)
    assert before and before.items() <= files_of(finished(folder)).items()
    (orphan,) = folder.glob("attempts/*/*/metadata.json")
    assert json.loads(orphan.read_text())["status"] != "recording"


def test_the_table_counts_frames_and_objects(resumed):
    _, folder, _, done = resumed
    _, table, note = done.stdout.split("\n\n")
    assert note.startswith("Each class's column counts the distinct objects")
    header, *rows = (line.split() for line in table.splitlines())
    cars = [
        len(
            {
                d.id
                for m in Recorded(path)["objects"]
                for d in m.detections
                if d.results[0].hypothesis.class_id == "car"
            }
        )
        for path in finished(folder)
    ]
    column = header.index("car") - len(header)
    assert [int(row[column]) for row in rows] == [*cars, sum(cars)] and all(cars)
    assert rows[0][:6] == ["00001_ClearNoon_seed1", "complete", "5", "0", "0.0", "0"]
    assert rows[-1][:2] == ["total", "20"]


def test_a_finished_campaign_records_nothing_more(resumed):
    file, folder, *_ = resumed
    before, attempts = files_of(finished(folder)), sorted(folder.glob("attempts/*/*"))
    done = run("campaign", file, "-o", folder, "--json")
    assert done.returncode == 0 and json.loads(done.stdout) == campaigns.listing(folder)
    assert (before, attempts) == (files_of(finished(folder)), sorted(folder.glob("attempts/*/*")))


def test_a_folder_of_another_campaign_or_of_none_is_refused(resumed, tmp_path):
    _, folder, *_ = resumed
    other, before = campaigns.write_campaign(tmp_path), campaigns.listing(folder)
    for output, message in ((folder, "another rig, simulator"), (tmp_path, "never overwritten")):
        done = run("campaign", other, "-o", output)
        assert done.returncode == 2 and message in done.stderr
    assert campaigns.listing(folder) == before


def test_an_export_keeps_each_drive_on_one_side_of_the_split(resumed, tmp_path):
    _, folder, *_ = resumed
    done = run("export", folder, "--format", "nuscenes", "-o", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    scenes, splits = (
        json.loads((tmp_path / "out/v1.0-trainval" / f"{name}.json").read_text())
        for name in ("scene", "splits")
    )
    seeds = {scene["name"]: scene["description"].rpartition("_")[2] for scene in scenes}
    assert [seeds[name] for name in splits["custom_train"]] == ["seed1", "seed1"]
    assert [seeds[name] for name in splits["custom_val"]] == ["seed2", "seed2"]


@pytest.mark.slow
def test_a_running_campaign_is_local_exclusive_and_stops_cleanly(tmp_path):
    file = campaigns.write_campaign(tmp_path, scenario={"duration": 3000})
    folder, pipes = tmp_path / "out", {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with started(command("campaign", file, "-o", folder), **pipes) as process:
        wait_until(lambda: any(path.stat().st_size > 1e5 for path in folder.rglob("*.mcap")))
        assert psutil.Process(process.pid).net_connections() == []
        second = run("campaign", file, "-o", folder)
        assert second.returncode == 2 and "already running" in second.stderr
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=60)
    assert process.returncode == 1 and "repeat the command" in errors and "Traceback" not in errors
    (attempt,) = folder.glob("attempts/*/*/metadata.json")
    assert Recorded(attempt.parent).sidecar["status"] == "interrupted"
    assert not finished(folder)


def test_a_run_that_keeps_aborting_is_given_up(tmp_path):
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\nkill -KILL $$\n")
    python.chmod(0o755)
    file = campaigns.write_campaign(tmp_path, workers=2)
    done = run("campaign", file, "-o", tmp_path / "out", "--python", python)
    assert done.returncode == 1 and "killed by signal 9" in done.stdout
    (entry,) = campaigns.listing(tmp_path / "out")["runs"]
    assert entry["status"] == "failed"
    assert [failure["server"][-1] for failure in entry["failures"]] == ["1", "2", "1"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, slow):
    """A client of a separately started scheduler with two workers."""
    home = tmp_path_factory.mktemp("cluster")
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    local += ["--scheduler-file", home / "scheduler.json"]
    with ExitStack() as stack:

        def dask(program, *options):
            arguments = [sys.executable, "-m", f"distributed.cli.dask_{program}", *local, *options]
            return stack.enter_context(started(arguments, cwd=home))

        dask("scheduler", "--port", "0")
        for _ in range(2):
            dask("worker", "--no-nanny", "--nthreads", "1", "--local-directory", home)
        with Client(scheduler_file=str(home / "scheduler.json"), timeout=120) as client:
            client.wait_for_workers(2, timeout=120)
            yield client


def on_cluster(cluster, file, folder):
    return "campaign", file, "-o", folder, "--scheduler", cluster.scheduler.address


@pytest.mark.slow
def test_it_runs_on_a_separate_scheduler_with_two_workers(cluster, tmp_path):
    def executed():
        return cluster.run(lambda dask_worker: dask_worker.state.executed_count)

    before = executed()
    file = campaigns.write_campaign(tmp_path, workers=2, matrix={"seed": [1, 2, 3]})
    done = run(*on_cluster(cluster, file, tmp_path / "out"))
    assert done.returncode == 0, done.stderr
    assert_complete_exactly_once(tmp_path / "out", 3)
    assert sorted(count - before[worker] for worker, count in executed().items()) == [1, 2]


@pytest.mark.slow
def test_a_stop_ends_the_runs_on_a_cluster_and_does_not_wait_for_its_queue(cluster, tmp_path):
    """The first campaign takes both workers, and has lost its terminal when it is stopped."""
    keys = {"workers": 2, "scenario": {"duration": 3000}, "matrix": {"seed": [1, 2]}}
    file, folder = campaigns.write_campaign(tmp_path, **keys), tmp_path / "out"
    with started(command(*on_cluster(cluster, file, folder)), stderr=subprocess.PIPE) as first:
        campaigns.wait_for_attempts(folder, first, "0", count=2)
        queued = command(*on_cluster(cluster, file, tmp_path / "queued"))
        with started(queued) as second:
            wait_until(lambda: len(cluster.who_has()) >= 4)
            second.terminate()
            assert second.wait(90) == 1
        first.stderr.close()
        first.terminate()
        first.wait(90)
    sidecars = [json.loads(path.read_text()) for path in folder.glob("attempts/*/*/metadata.json")]
    assert len(sidecars) == 2 and all("ended early" in sidecar["reason"] for sidecar in sidecars)
