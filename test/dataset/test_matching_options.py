import pytest

from carla_sync.api import Deskewing, Matching
from carla_sync.errors import BadInputError
from support.foreign_bags import (
    CAMERA,
    LIDAR,
    Unpacked,
    drive,
    run,
    steady,
    write_bag,
)

LEFT = "/left/image_raw"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--topic", "/absent"], "there are: /camera/image_raw, /imu, /lidar/points"),
        (["--topic", "/tf"], "choose an image, cloud"),
        (["--reference", "/imu"], "cannot be the reference"),
        (["--topic", CAMERA, "--offset", "/imu=1"], "add it to them. Try: --topic /imu"),
        (["--offset", CAMERA], "TOPIC=VALUE"),
        (["--offset", f"{CAMERA}=nan"], "takes a number"),
        (["--threshold-ms", "-1"], "0 or more"),
        (["--start", "2", "--end", "1"], "window is empty"),
        (["--encoding", f"{CAMERA}=rgb8"], "need 6 bytes per row"),
        (["--sweep-instant", "end"], "no point times"),
    ],
)
def test_bad_options_are_refused_before_any_work(bag, tmp_path, options, message):
    assert message in run("unpack", bag, "-o", tmp_path / "out", *options, code=2)
    assert not (tmp_path / "out").exists()


def test_an_imu_that_is_left_out_is_named_and_an_offset_adds_it(bag, tmp_path):
    assert "Try: --optional /imu" in run("unpack", bag, "-o", tmp_path / "a")
    assert not (tmp_path / "a/samples").exists()
    assert "--optional" not in run("unpack", bag, "-o", tmp_path / "b", "--offset", "/imu=0.001")
    assert (tmp_path / "b/samples/imu.csv").exists()


def test_two_lidars_are_ambiguous_and_a_radar_is_not(tmp_path):
    streams = {LIDAR: steady(10, 1), "/radar/points": steady(10, 1)}
    Unpacked(write_bag(tmp_path / "a", drive(streams)), tmp_path / "out")
    two = write_bag(tmp_path / "b", drive(streams | {"/rear/points": steady(10, 1)}))
    assert f"one of {LIDAR}, /rear/points." in run("unpack", two, "-o", tmp_path / "x", code=2)


@pytest.mark.parametrize(
    ("kind", "option"),
    [
        (Deskewing, {"unit": "ns"}),
        (Deskewing, {"stamp_marks": "last"}),
        (Matching, {"sweep_instant": "centre"}),
        (Matching, {"topics": LIDAR}),
        (Matching, {"every": 0}),
        (Matching, {"every": -1}),
        (Matching, {"threshold_ns": 0.05}),
        (Matching, {"offsets_ns": {LEFT: -0.03}}),
    ],
)
def test_bad_python_options_are_named(kind, option):
    with pytest.raises(BadInputError, match=next(iter(option))):
        kind(**option)
