import numpy as np
import pytest

from support.data import public_data
from support.findings import only_finding
from support.foreign_bags import CAMERA, LIDAR, MS, T0, S, drive, inspected, steady, write_bag


@pytest.mark.parametrize("shifted", [LIDAR, CAMERA])
@pytest.mark.parametrize(
    ("clock_s", "cause"),
    [(37, "tai-utc"), (-37, "tai-utc"), (90 - T0 // S, "boot-clock"), (-(10**8), "unsynchronised")],
)
def test_a_clock_that_is_off_is_named(tmp_path, shifted, clock_s, cause):
    streams = {LIDAR: steady(10, 2), CAMERA: steady(10, 2)}
    finding = only_finding(tmp_path, drive(streams | {shifted: steady(10, 2, 0, clock_s * S)}))
    assert (finding["code"], finding["topic"], finding["cause"]) == ("clock-offset", shifted, cause)
    assert finding["offset_s"] == pytest.approx(clock_s, abs=1e-3)
    assert finding["message"].endswith(f"--offset {shifted}={-clock_s}")


@pytest.mark.parametrize("received", ["at true time", "after the stamp", "as stamped"])
def test_a_camera_drifting_from_2_to_35_ms_in_four_hours(tmp_path, received):
    rng, true_ns = np.random.default_rng(0), T0 + np.arange(0, 4 * 3600, 10) * S
    error_ns = np.linspace(2 * MS, 35 * MS, len(true_ns)) + rng.normal(0, 2 * MS, len(true_ns))
    streams = {LIDAR: (true_ns,) * 2, CAMERA: (true_ns + error_ns.astype(int),) * 2}
    if received != "as stamped":
        for topic, (stamps_ns, _) in streams.items():
            sent_ns = true_ns if received == "at true time" else stamps_ns
            streams[topic] = stamps_ns, sent_ns + rng.integers(40 * MS, 50 * MS, len(true_ns))
    finding = only_finding(tmp_path, drive(streams))
    assert (finding["code"], finding["topic"]) == ("clock-drift", CAMERA)
    assert finding["ppm"] == pytest.approx(33e3 / (4 * 3600), rel=0.1)


def test_a_free_running_camera_is_not_drift(tmp_path):
    lidar_ns = T0 + np.arange(300) * S
    camera_ns = T0 + np.arange(300) * (S + 100_000)
    bag = write_bag(tmp_path, drive({LIDAR: (lidar_ns,) * 2, CAMERA: (camera_ns,) * 2}))
    assert inspected(bag)["findings"] == []


def test_a_sensor_with_dates_is_not_blamed_for_the_others_boot_clock(tmp_path):
    since_boot_ns = 52 * S + np.arange(20) * 100 * MS
    streams = {LIDAR: (since_boot_ns + T0, since_boot_ns), CAMERA: (since_boot_ns,) * 2}
    assert "its stamps are dates" in only_finding(tmp_path, drive(streams))["message"]


def test_the_ouster_imu_is_on_a_boot_clock():
    (finding,) = inspected(public_data("bags/ouster_os1_ros1_profile.mcap"))["findings"]
    assert (finding["topic"], finding["cause"]) == ("/os1_cloud_node/imu", "boot-clock")
    assert finding["offset_s"] == pytest.approx(1622 - 1588075038, abs=2)


@pytest.mark.parametrize(("hz", "late_ms", "is_found"), [(2, 150, True), (2, 30, False)])
def test_a_camera_that_most_frames_miss_is_found(tmp_path, hz, late_ms, is_found):
    records = drive({LIDAR: steady(hz, 5), CAMERA: steady(hz, 5, late_ms)})
    findings = inspected(write_bag(tmp_path, records))["findings"]
    found = [(f["code"], f["topic"], f["count"], f["offset_s"]) for f in findings]
    assert found == [("unmatched", CAMERA, 10, 0.15)] * is_found
