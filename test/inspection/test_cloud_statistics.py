import numpy as np
import pytest

from support.findings import only_finding, sweeps
from support.foreign_bags import LIDAR, inspected, ring, run, write_bag


def test_invalid_points_are_counted_and_declared_misses_are_not(tmp_path):
    points = ring(200)
    points["x"][:3], points["z"][3:5], points["intensity"][5] = np.nan, [np.inf, 1e30], 7
    report = inspected(write_bag(tmp_path / "a", sweeps([points] * 4)))
    (finding,), lidar = report["findings"], report["topics"][LIDAR]
    assert (finding["code"], finding["count"]) == ("invalid-points", 20)
    assert lidar["values"]["x"]["finite_share"] == 197 / 200
    assert (lidar["values"]["intensity"]["max"], lidar["points"]["mean"]) == (7, 200)

    organised = ring(200).reshape(2, 100)
    organised[0, :9] = (np.nan,) * 4
    assert (
        inspected(write_bag(tmp_path / "b", sweeps([organised] * 4, dense=False)))["findings"] == []
    )


@pytest.mark.parametrize("size", [0, 50])
def test_clouds_that_are_all_empty_are_an_error(tmp_path, size):
    blank = np.zeros(size, ring(1).dtype)
    finding = only_finding(tmp_path / "a", sweeps([blank] * 4))
    assert (finding["code"], finding["severity"], finding["count"]) == ("empty-clouds", "error", 4)
    assert inspected(write_bag(tmp_path / "b", sweeps([blank, ring(50)])))["findings"] == []


@pytest.mark.parametrize(
    ("arcs", "is_partial"),
    [
        ([(0, 180), (180, 180)] * 3, True),
        ([(0, 72), (72, 72), (144, 72), (216, 72), (288, 72)], True),
        ([(180, 180)] * 4, True),
        ([(0, 360), (0, 360), (0, 100), (0, 360)], True),
        ([(-60, 120)] * 4, False),
        ([(-90, 180)] * 4, False),
        ([(300, 60), (0, 360), (0, 360)], False),
    ],
)
def test_part_sweeps_are_told_from_a_narrow_sensor(tmp_path, arcs, is_partial):
    report = inspected(write_bag(tmp_path, sweeps([ring(500, *arc) for arc in arcs])))
    assert [finding["code"] for finding in report["findings"]] == ["partial-sweep"] * is_partial


def test_part_sweeps_that_a_rig_asked_for_are_no_alarm(tmp_path):
    run("collect", "legacy_bev", "--simulator", "builtin", "--duration", 0.3, "-o", tmp_path)
    (finding,) = inspected(tmp_path)["findings"]
    assert (finding["code"], finding["severity"]) == ("partial-sweep", "info")


def test_constant_point_times(tmp_path):
    assert only_finding(tmp_path, sweeps([ring(9, extra=[("t", "u4")])]))["code"] == "point-times"
