import json

import cv2
import pytest
from click.testing import CliRunner

from carla_sync.cli.main import main
from carla_sync.simulation.audit import audit
from support.rigs import make_rig, sensor, write_rig
from support.worlds import record


def check(*arguments):
    return CliRunner().invoke(main, ["check", *map(str, arguments)])


def test_carlas_default_lidar_sweeps_half_a_turn_a_tick():
    lidar = json.loads(check("legacy_bev", "--json").stdout)["sensors"]["lidar_top"]
    assert (lidar["rays_per_tick"], lidar["degrees_per_tick"], lidar["rays_per_turn"]) == (
        2800,
        180,
        5600,
    )
    assert lidar["rays_cast_per_tick"] == 32 * 88
    assert lidar["mount"] == {"x": 0, "y": 0, "z": 2.5, "roll": 0, "pitch": 0, "yaw": -90}
    assert lidar["carla_defaults_that_differ"]["range"] == {"0.9.15": 10, "0.10": 50}
    assert "2,800 rays and 180 degrees a tick" in check("legacy_bev").stdout


def test_overlaps_and_blind_sectors():
    views = [sensor("rgb", {"fov": 90}, id=f"c{yaw}", yaw=yaw) for yaw in (0, 60, 180)]
    found = audit(make_rig(*views, sensor("depth", {"fov": 90}))).coverage["camera"].document()
    assert found == {
        "covered_deg": 240,
        "overlaps_deg": [[15, 45]],
        "blind_deg": [[-135, -45], [105, 135]],
    }


def test_the_text_gives_directions_as_yaw_and_omits_a_cameras_defaults(tmp_path):
    camera = sensor("rgb", {"fov": 100, "iso": 400})
    printed = check(write_rig(tmp_path / "rig.yaml", camera)).stdout
    assert "blind 50 through the rear to -50" in printed
    assert "fov=100" in printed and "iso=400" in printed and "gamma" not in printed


def test_disk_per_minute():
    rig = make_rig(sensor("rgb", {"image_size_x": 1000, "image_size_y": 1000}, rate_hz=10))
    assert audit(rig).disk_mb_per_minute == pytest.approx(3 * 600, rel=0.001)


@pytest.mark.parametrize("rate_hz", [3, 7, 12])
def test_the_predicted_gap_is_the_recorded_one(tmp_path, rate_hz):
    rig = make_rig(sensor("imu"), sensor("gnss", rate_hz=rate_hz), sync={"threshold_ms": 1000})
    (stream,) = record(tmp_path, rig).sidecar["sync"]["streams"].values()
    assert audit(rig).sensors["gnss"].max_gap_ms == stream["max_ms"]


def test_a_sensor_too_slow_for_the_threshold_is_flagged():
    (warning,) = audit(make_rig(sensor("lidar"), sensor("gnss", rate_hz=1))).document()["warnings"]
    assert warning.startswith("gnss reports too rarely")


def test_the_plot_is_drawn_and_never_overwritten(tmp_path):
    plot = tmp_path / "coverage.png"
    assert check("nuscenes", "--plot", plot).exit_code == 0
    assert cv2.imread(str(plot)).std() > 10
    assert check("nuscenes", "--plot", plot).exit_code == 2


def test_a_bad_rig_exits_with_2(tmp_path):
    result = check(write_rig(tmp_path / "rig.yaml", sensor("lidar", {"drop_prob": 1})), "--json")
    assert result.exit_code == 2
    assert "dropoff_general_rate" in result.output


def test_renders_count_the_hidden_depth_cameras_and_every_tick():
    assert "240 images a simulated second, of which 72 are recorded" in check("nuscenes").stdout
    # One view: they share a hidden depth camera, and only the timer spares renders.
    cameras = [sensor("rgb", {"sensor_tick": 0.2}), sensor("instance", rate_hz=10)]
    report = audit(make_rig(*cameras, sensor("imu", rate_hz=100)))
    assert (report.renders_per_s, report.images_per_s) == (5 + 100 + 100, 15)


def test_a_clock_offset_counts_in_the_gap_and_a_lens_in_the_coverage():
    fisheye = {"model": "equidistant", "coefficients": []}
    camera = sensor("rgb", {"fov": 90}, clock={"offset_ms": 30}, distortion=fisheye)
    report = audit(make_rig(sensor("lidar"), camera, sync={"threshold_ms": 10}))
    assert report.sensors["rgb"].max_gap_ms == 30
    assert [note.code for note in report.warnings] == ["incomplete_frames"]
    # The edge is one focal length from the centre, which is one radian.
    assert report.coverage["camera"].covered_deg == pytest.approx(114.6, abs=0.2)


def test_the_summary_comes_before_the_sensors():
    summary, first_sensor, *_ = check("nuscenes").stdout.split("\n\n")
    assert all(word in summary for word in ("the rig is valid", "Disk:", "GPU load:", "Coverage,"))
    assert "(sensor." in first_sensor and "(sensor." not in summary
