import cv2
import numpy as np
import pytest

from support.drives import export
from support.foreign_bags import run
from support.recordings import cloud, moved, xyz
from support.rigs import make_rig, sensor
from support.worlds import car, record, scene, straight


@pytest.mark.parametrize("yaw", [0, -90, 180])
def test_a_car_ahead_on_the_right_is_there_whatever_the_mount(tmp_path, yaw):
    rig = make_rig(sensor("lidar", {"channels": 32}, yaw=yaw, x=0.5), duration=0.1)
    recorded = record(tmp_path / "in", rig, scene(car(5, straight(0, 10.1, 5.1))))
    export("bev", tmp_path / "out", recorded.folder)
    grid = np.load(tmp_path / "out/bev/000000.npy")
    assert grid.shape == (2, 256, 256) and grid.dtype == np.float32
    rows, columns = np.nonzero(grid[1])
    assert (columns.min(), rows.min()) == (128 + 32, 128 + 16) and columns.max() <= 128 + 48
    picture = cv2.imread(str(tmp_path / "out/preview/000000.png"))
    up, right = np.nonzero(picture[..., 2] > picture[..., 0])
    assert up.max() == 127 - 32 and right.min() == 128 + 16


def test_the_vehicle_is_no_obstacle_to_itself(tmp_path):
    recorded = record(tmp_path / "in", make_rig(sensor("lidar", z=1.7), duration=0.1), scene())
    assert (xyz(cloud(recorded["lidar"][0]))[:, 2] > -1).sum() > 100
    export("bev", tmp_path / "out", recorded.folder)
    road, above = np.load(tmp_path / "out/bev/000000.npy")
    assert road.any() and not above.any()


def test_the_grid_is_numpys_histogram_with_any_settings(street, tmp_path):
    options = (
        "--bev-range",
        20,
        "--bev-pixels-per-metre",
        2,
        "--bev-split",
        1,
        "--bev-max-points",
        9,
    )
    export("bev", tmp_path / "out", street.folder, "--every", 30, "--no-deskew", *options)
    x, y, z = moved(street.ego_from("ego_vehicle/lidar"), xyz(cloud(street["lidar"][30]))).T
    bins = np.linspace(-20, 20, 81)
    counts = [np.histogram2d(-y[part], x[part], bins)[0] for part in (z <= 1, z > 1)]
    differs = abs(np.load(tmp_path / "out/bev/000001.npy") - np.minimum(counts, 9) / 9) > 1e-6
    assert differs.mean() < 0.003  # rays that lie on a cell's border
    assert (tmp_path / "out/index.csv").read_text().endswith(f",{street.stamps('lidar')[30]}\n")


@pytest.mark.parametrize("value", ["0", "-1", "nan", "1e9", "0.3"])
def test_a_grid_that_cannot_be_is_refused(tmp_path, value):
    said = run(
        "export", "x", "--format", "bev", "-o", tmp_path / "out", "--bev-range", value, code=2
    )
    assert "cells wide" in said
