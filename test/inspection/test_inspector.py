import numpy as np
import pytest

from carla_sync.bags.bag import Bag
from carla_sync.dataset.cameras.projection import ProjectionOptions
from carla_sync.dataset.matching_options import Matching
from carla_sync.errors import Option
from carla_sync.inspection.inspector import Inspection
from support.foreign_bags import (
    CAMERA,
    FORMATS,
    LIDAR,
    MS,
    drive,
    inspected,
    run,
    steady,
    write_bag,
)


@pytest.mark.parametrize("storage", FORMATS)
def test_a_clean_bag_raises_no_alarm(tmp_path, storage):
    rng, streams = np.random.default_rng(0), {}
    for topic, hz, latency_ms in ((LIDAR, 10, 110), (CAMERA, 25, 40), ("/imu", 50, 20)):
        stamps_ns, receive_ns = steady(hz, 20, latency_ms=latency_ms)
        streams[topic] = [
            t + rng.normal(0, 2 * MS, len(t)).astype(int) for t in (stamps_ns, receive_ns)
        ]
    report = inspected(write_bag(tmp_path, drive(streams, storage), storage))
    camera = report["topics"][CAMERA]
    assert report["findings"] == [] and (camera["count"], camera["missing"]) == (500, 0)
    assert camera["rate_hz"] == pytest.approx(25, rel=1e-3)
    assert camera["jitter_ms"] == pytest.approx(2 * 2**0.5, rel=0.15)
    assert camera["latency_ms"]["median"] == pytest.approx(40, abs=1)
    assert 20 < report["suggested_threshold_ms"] < 30


def test_the_reference_is_chosen_as_for_other_commands(tmp_path):
    bag = write_bag(tmp_path, drive({LIDAR: steady(10, 2), CAMERA: steady(10, 2, phase_ms=20)}))
    assert inspected(bag)["reference"] == LIDAR
    report = inspected(bag, "--reference", CAMERA.lstrip("/"))
    assert report["reference"] == CAMERA and "gap_to_reference" not in report["topics"][CAMERA]
    assert report["topics"][LIDAR]["gap_to_reference"]["median_ms"] == 20


@pytest.mark.parametrize(("camera_hz", "is_advised"), [(10, False), (30, False), (4, True)])
def test_a_threshold_is_advised_only_where_it_gains_frames(tmp_path, camera_hz, is_advised):
    streams = {LIDAR: steady(min(camera_hz + 1, 10), 3), CAMERA: steady(camera_hz, 3, phase_ms=20)}
    said = run("inspect", write_bag(tmp_path, drive(streams)), code=None)
    assert ("--threshold-ms" in said.splitlines()[0]) == is_advised


@pytest.mark.parametrize("option", ["--reference", "--camera", "--topic", "--optional"])
def test_a_name_that_the_bag_lacks_is_refused(tmp_path, option):
    bag = write_bag(tmp_path, drive({LIDAR: steady(10, 1), CAMERA: steady(10, 1)}))
    said = run("inspect", bag, option, "rear", code=2)
    assert "rear" in said and CAMERA in said


def test_a_fix_is_an_option_in_the_library_and_a_flag_in_every_output(tmp_path):
    stamps_ns, receive_ns = steady(10, 1)
    path = write_bag(tmp_path, drive({LIDAR: steady(10, 1), CAMERA: (0 * stamps_ns, receive_ns)}))
    with Bag(path) as bag:
        (finding,) = Inspection(bag, Matching(), ProjectionOptions()).report.findings
    assert finding.options == (Option("receive_time", CAMERA),) and "--" not in finding.message
    (entry,), page = inspected(path)["findings"], tmp_path / "report.html"
    assert entry.keys() == {"code", "severity", "topic", "message", "count"}
    printed = run("inspect", path, "--html", page, code=1)
    for text in (entry["message"], printed, page.read_text(encoding="utf-8")):
        assert f"--receive-time {CAMERA}" in text


def test_a_mount_that_cannot_be_checked_has_every_key(tmp_path):
    bag = write_bag(tmp_path, drive({CAMERA: steady(10, 1)}))
    report = inspected(bag, "--against", bag)
    for mounts in (report["mounts"], report["against"]["mounts"]):
        assert (mounts[CAMERA]["state"], mounts[CAMERA]["lidar"]) == ("unknown", None)


def test_the_matching_options_reach_the_check_of_the_mounts(tmp_path):
    bag = write_bag(tmp_path, drive({LIDAR: steady(5, 2), CAMERA: steady(5, 2, phase_ms=70)}))
    assert (
        "cannot be synchronised" in inspected(bag, "--threshold-ms", 50)["mounts"][CAMERA]["reason"]
    )
    assert "camera_info" in inspected(bag, "--threshold-ms", 80)["mounts"][CAMERA]["reason"]
