import json
import os
import signal
import subprocess
import sys
import time
import tracemalloc

import pytest
from mcap.reader import make_reader

from carla_sync.errors import CarlaSyncError
from carla_sync.recording.mcap_writer import McapWriter
from carla_sync.simulation.builtin.simulator import BuiltinSimulator
from support.processes import command, wait_for_data, with_small_disk
from support.recordings import LATCHED, P, Recorded
from support.rigs import KINDS, make_rig, sensor, write_rig
from support.worlds import record, scene

NOISY = {"noise_stddev": 0.02, "dropoff_general_rate": 0.1}


def run(*arguments):
    return subprocess.run(command(*arguments), capture_output=True, text=True)


def test_counts_stamps_and_the_sync_table(tmp_path):
    rig = make_rig(
        sensor("imu", rate_hz=100), sensor("depth", rate_hz=12), sensor("lidar"), duration=2
    )
    recorded = record(tmp_path, rig)
    start, tick = 10**9, 10**7
    assert recorded.stamps("imu") == [start + n * tick for n in range(1, 201)]
    assert recorded.stamps("lidar") == [start + 10 * n * tick for n in range(1, 21)]
    images = [start + -(-100 * n // 12) * tick for n in range(1, 25)]
    assert recorded.stamps("depth/image") == recorded.stamps("depth/camera_info") == images
    assert recorded.log_times[f"{P}/depth/image"] == images
    assert recorded.stamps("/sync/frames") == recorded.stamps("lidar")
    rows = [row for row in recorded.table() if row["topic"] == f"{P}/depth/image"]
    for number, (row, sweep) in enumerate(zip(rows, recorded.stamps("lidar"), strict=True)):
        nearest = min(images, key=lambda image: (abs(image - sweep), image))
        expected = [number, sweep, nearest, abs(nearest - sweep) / 1e6]
        assert [float(v) for k, v in row.items() if k != "topic"] == expected
    assert list(rows[0]) == ["frame", "reference_stamp_ns", "topic", "stamp_ns", "diff_ms"]
    assert recorded.sidecar["sync"]["streams"][f"{P}/depth/image"]["max_ms"] == 40
    recorded.assert_accounted_for()


@pytest.mark.slow
def test_a_period_is_exact_over_10000_ticks(tmp_path):
    rig = make_rig(sensor("gnss", rate_hz=30), tick_hz=60, duration=170)
    stamps = record(tmp_path, rig, scene()).stamps("gnss")
    assert stamps == [10**9 + round(n * 10**9 / 30) for n in range(1, 5101)]


def test_the_sidecar_says_builtin_and_what_really_was(tmp_path):
    rig = make_rig(sensor("lidar", NOISY), map="Town05", weather="HardRainNoon", seed=3, id="x")
    sidecar = record(tmp_path, rig).sidecar
    expected = {
        "format_version": 1,
        "status": "complete",
        "scenario_id": "x",
        "simulator": "builtin",
        "carla_version": None,
        "map": "builtin_street",
        "weather": None,
        "seed": 3,
        "recording_duration_sec": 1,
    }
    assert {key: sidecar[key] for key in expected} == expected
    assert sidecar["sensors"]["lidar"]["attributes"]["noise_stddev"] == 0.02
    assert {"tag": 24, "name": "RoadLines", "class_id": 0} in sidecar["label_table"]


@pytest.mark.slow
def test_a_sidecar_repeats_its_run_byte_for_byte(tmp_path):
    sensors = [sensor(kind, NOISY if kind == "lidar" else {}) for kind in KINDS]
    rig = write_rig(tmp_path / "rig.yaml", *sensors)
    first = run("collect", rig, "--simulator", "builtin", "--seed", 5, "-o", tmp_path / "a")
    assert first.returncode == 0
    assert "points from 57,600 rays cast" in first.stdout
    assert run("collect", tmp_path / "a/metadata.json", "-o", tmp_path / "b").returncode == 0
    assert (
        run("collect", tmp_path / "a/metadata.json", "--seed", 6, "-o", tmp_path / "c").returncode
        == 0
    )
    a, b, c = (Recorded(tmp_path / name).raw for name in "abc")
    assert a == b
    assert a[f"{P}/rgb/image"] != c[f"{P}/rgb/image"]


def test_keep_frames_stores_only_matched_images_and_counts_the_rest(tmp_path):
    sensors = sensor("lidar"), sensor("depth", rate_hz=20), sensor("gnss", rate_hz=5)
    recorded = record(tmp_path, make_rig(*sensors, recording={"keep": "frames"}))
    assert recorded.stamps("lidar") == recorded.stamps("depth/image") == recorded.stamps("gnss")
    assert recorded.sidecar["topics"][f"{P}/depth/image"]["left_out"] == {
        "not_in_a_complete_frame": 15
    }
    assert (recorded.sidecar["sync"]["frames"], recorded.sidecar["sync"]["incomplete_frames"]) == (
        5,
        5,
    )
    assert recorded.sidecar["status"] == "complete"
    recorded.assert_accounted_for()


@pytest.mark.slow
@pytest.mark.parametrize("split", [{"split_duration_s": 0.5}, {"split_size_mb": 0.3}])
def test_splitting_loses_nothing_and_every_file_has_the_static_transforms(tmp_path, split):
    whole = record(tmp_path / "whole", make_rig(sensor("lidar"), sensor("rgb"), duration=2))
    rig = make_rig(sensor("lidar"), sensor("rgb"), duration=2, recording=split)
    parts = record(tmp_path / "parts", rig)
    files = list((tmp_path / "parts").glob("*.mcap"))
    assert len(files) == 4 if "split_duration_s" in split else len(files) > 2
    latched = {topic: whole.raw[topic] * len(files) for topic in LATCHED}
    assert parts.raw == whole.raw | latched
    for path in files:
        with path.open("rb") as file:
            assert len(list(make_reader(file).iter_messages(["/tf_static"]))) == 1
    parts.assert_accounted_for()


def test_a_simulator_that_fails_leaves_a_whole_bag_and_is_closed(tmp_path):
    class Failing(BuiltinSimulator):
        ticks, closed = 0, False

        def tick(self):
            self.ticks += 1
            if self.ticks > 8:
                raise CarlaSyncError("It broke.")
            return super().tick()

        def close(self):
            self.closed = True

    simulator = Failing()
    recorded = record(tmp_path, make_rig(sensor("lidar")), simulator)
    assert (recorded.sidecar["status"], recorded.sidecar["reason"]) == ("failed", "It broke.")
    assert recorded.sidecar["topics"][f"{P}/lidar"]["left_out"] == {"run_ended_early": 6}
    assert simulator.closed
    recorded.assert_accounted_for()


@pytest.mark.slow
@pytest.mark.parametrize("signals", [[signal.SIGINT], [signal.SIGINT] * 3, [signal.SIGTERM]])
def test_a_signal_closes_the_recording_cleanly(tmp_path, signals):
    rig = write_rig(tmp_path / "rig.yaml", sensor("lidar"), sensor("rgb"), duration=3600)
    arguments = command("collect", rig, "--simulator", "builtin", "-o", tmp_path / "out")
    process = subprocess.Popen(arguments, stderr=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    wait_for_data(tmp_path / "out", process)
    assert json.loads((tmp_path / "out/metadata.json").read_text())["status"] == "recording"
    assert run("recover", tmp_path / "out").returncode == 2
    for number in signals:
        os.kill(process.pid, number)
        time.sleep(0.005)
    assert "Traceback" not in process.communicate(timeout=60)[1]
    recorded = Recorded(tmp_path / "out")
    assert (process.returncode, recorded.sidecar["status"]) == (0, "interrupted")
    recorded.assert_accounted_for()


@pytest.mark.slow
def test_a_full_disk_is_foretold_and_leaves_a_whole_bag(tmp_path):
    arguments = command("collect", "--simulator", "builtin", "-o", tmp_path / "disk/out")
    result = with_small_disk(tmp_path / "disk", "20m", arguments, keep=tmp_path / "kept")
    assert result.returncode == 1
    assert "may not fit on the disk" in result.stderr
    assert "No space left on device" in result.stderr
    assert "Traceback" not in result.stderr
    recorded = Recorded(tmp_path / "kept/out")
    assert recorded.sidecar["status"] == "failed"
    assert len(recorded["lidar_top"]) > 3
    recorded.assert_accounted_for()


def test_an_existing_output_is_refused_and_an_empty_one_is_used(tmp_path):
    arguments = (
        "collect",
        "legacy_bev",
        "--simulator",
        "builtin",
        "--duration",
        0.2,
        "-o",
        tmp_path,
    )
    assert run(*arguments).returncode == 0
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    again = run(*arguments)
    assert (again.returncode, "never overwritten" in again.stderr) == (2, True)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_carla_is_the_default_and_never_falls_back(tmp_path):
    result = run("collect", "--host", "127.0.0.1", "--port", 1, "-o", tmp_path / "out")
    assert result.returncode == 1
    assert len(result.stderr.splitlines()) == 1
    assert not (tmp_path / "out").exists()


def test_help_imports_nothing_heavy():
    code = "import sys, carla_sync.cli.main; print({'numpy', 'cv2', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.slow
@pytest.mark.parametrize("reference", ["lidar", "gnss"])
def test_keep_frames_holds_little_even_with_a_very_slow_stream(tmp_path, reference):
    class Watched(McapWriter):
        def write(self, topic, log_time_ns, data):
            if topic == "/tf":  # never held
                self.now_ns = log_time_ns
            elif topic.endswith("/image"):
                delays_ns.append(self.now_ns - log_time_ns)
            super().write(topic, log_time_ns, data)

    delays_ns, held = [], []
    sensors = (
        sensor("lidar"),
        sensor("depth", rate_hz=20),
        sensor("gnss", rate_hz=0.25, optional=True),
    )
    rig = make_rig(
        *sensors, duration=8, sync={"reference": reference}, recording={"keep": "frames"}
    )
    tracemalloc.start()
    recorded = record(
        tmp_path,
        rig,
        scene(),
        open_storage=Watched,
        on_tick=lambda _: held.append(tracemalloc.get_traced_memory()[0]),
    )
    tracemalloc.stop()
    assert recorded.stamps("depth/image") == recorded.stamps(reference)
    assert max(delays_ns) <= 500_000_000
    assert max(held[20:]) - held[20] < 3_000_000  # four seconds of messages are 7 MB
    recorded.assert_accounted_for()


def test_a_run_with_no_complete_frame_fails_and_was_warned_of(tmp_path, caplog):
    sidecar = record(tmp_path, make_rig(sensor("lidar"), sensor("depth", rate_hz=0.5))).sidecar
    assert (sidecar["status"], f"{P}/depth/image were not within" in sidecar["reason"]) == (
        "failed",
        True,
    )
    assert "depth reports too rarely" in caplog.text


@pytest.mark.parametrize(
    "arguments", [["check", "~nobody_here/a.yaml"], ["collect", "-o", "x" * 300]]
)
def test_odd_paths_are_bad_input(arguments):
    assert run(*arguments).returncode == 2
