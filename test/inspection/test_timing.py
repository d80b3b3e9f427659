import json

import numpy as np
import pytest

from carla_sync.sync.clocks import Timing
from carla_sync.sync.losses import estimate
from support.findings import only_finding
from support.foreign_bags import CAMERA, LIDAR, T0, S, drive, inspected, steady, write_bag
from support.rigs import make_rig, sensor
from support.worlds import record


@pytest.mark.parametrize(
    ("code", "spoil", "figures"),
    [
        ("zero-stamps", lambda t: t * 0, {"severity": "error"}),
        (
            "zero-stamps",
            lambda t: t * (np.arange(60) % 20 > 0),
            {"severity": "warning", "count": 3},
        ),
        ("constant-stamps", lambda t: t * 0 + T0, {}),
        ("constant-stamps", lambda t: t // S * S, {}),
        ("stamp-unit", lambda t: t // 1000, {}),
        ("stamp-unit", lambda t: (t - T0 + S) * 1000, {}),
        ("stamp-unit", lambda t: t // S * S + t % S // 1000, {}),
        ("time-jump", lambda t: t - (np.arange(60) >= 40) * 2 * S, {"step_s": -2, "at_s": 4}),
        ("time-jump", lambda t: t + (np.arange(60) >= 40) * S // 2, {"step_s": 0.5, "at_s": 4}),
    ],
)
def test_bad_stamps_give_one_finding(tmp_path, code, spoil, figures):
    stamps_ns, receive_ns = steady(10, 6)
    finding = only_finding(
        tmp_path, drive({LIDAR: steady(10, 6), CAMERA: (spoil(stamps_ns), receive_ns)})
    )
    assert ({"code": code, "topic": CAMERA} | figures).items() <= finding.items()


def test_gaps_count_the_missing_messages(tmp_path):
    camera = [np.delete(times, [5, 20, 21, 22, *range(40, 70)]) for times in steady(20, 6)]
    finding = only_finding(tmp_path, drive({LIDAR: steady(10, 6), CAMERA: camera}))
    assert (finding["code"], finding["count"]) == ("gaps", 34)


@pytest.mark.parametrize("simulator", [None, "builtin"])
def test_a_pause_is_named_and_only_what_was_lost_is_missing(tmp_path, simulator):
    lidar = [np.delete(times, [5, *range(21, 40)]) for times in steady(10, 6)]
    bag = write_bag(tmp_path, drive({LIDAR: lidar}))
    record(tmp_path / "run", make_rig(sensor("lidar", {"points_per_second": 1600}), duration=0.1))
    sidecar = json.loads((tmp_path / "run/metadata.json").read_text())
    left_out = {"paused": 19, "never_arrived": 1}
    account = {"type": "sensor_msgs/msg/PointCloud2", "expected": 60, "written": 40}
    sidecar |= {"simulator": simulator, "sensors": {}}
    sidecar["topics"] = {LIDAR: account | {"left_out": left_out}}
    sidecar["pauses"] = [{"after_ns": int(lidar[1][19]), "until_ns": int(lidar[1][20]) - S // 10}]
    (bag / "metadata.json").write_text(json.dumps(sidecar))
    findings = {finding.pop("code"): finding for finding in inspected(bag)["findings"]}
    assert findings.keys() == {"paused", "gaps"} and findings["gaps"]["count"] == 1
    assert (findings["paused"]["severity"], findings["paused"]["at_s"]) == ("info", 2)
    assert "skipped 19 messages" in findings["paused"]["message"]


@pytest.mark.parametrize("lost", [30, 400])
def test_inspect_and_the_recorder_count_the_same_losses_under_jitter(tmp_path, lost):
    rng = np.random.default_rng(lost)
    stamps_ns, receive_ns = steady(10, 60)
    stamps_ns = stamps_ns + rng.normal(0, S / 100, 600).astype(np.int64)
    gone = rng.choice(np.arange(1, 599), lost, replace=False)
    lidar = Timing(np.delete(stamps_ns, gone), np.delete(receive_ns, gone))
    report = inspected(write_bag(tmp_path, drive({LIDAR: lidar})))
    assert report["topics"][LIDAR]["missing"] == lost
    assert estimate(lidar, receive_ns[-1]).gaps.total() == lost


def test_a_sensor_that_died_during_a_live_recording_is_reported(tmp_path):
    lidar = steady(10, 4)
    bag = write_bag(tmp_path, drive({LIDAR: lidar}))
    record(tmp_path / "run", make_rig(sensor("lidar", {"points_per_second": 1600}), duration=0.1))
    sidecar = json.loads((tmp_path / "run/metadata.json").read_text())
    account = {"type": "sensor_msgs/msg/PointCloud2", "expected": 63, "written": 40}
    silence = {"after_stamp_ns": int(lidar[0][-1]), "missing": 20, "to_the_end": True}
    sidecar |= {"simulator": None, "sensors": {}, "gaps": {LIDAR: [silence]}}
    sidecar["topics"] = {LIDAR: account | {"left_out": {"never_arrived": 23}}}
    (bag / "metadata.json").write_text(json.dumps(sidecar))
    (finding,) = inspected(bag)["findings"]
    assert (finding["code"], finding["count"]) == ("gaps", 23)
    assert "accounts for 20 of them" in finding["message"] and "QoS" in finding["message"]
    sidecar["topics"] = {LIDAR: account | {"expected": 60, "left_out": {"never_arrived": 20}}}
    (bag / "metadata.json").write_text(json.dumps(sidecar))
    (finding,) = inspected(bag)["findings"]
    assert "accounts for 20 of them" in finding["message"] and "QoS" not in finding["message"]
