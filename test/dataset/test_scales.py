"""Values stay true on their way into a dataset."""

import cv2
import numpy as np
import pytest

from carla_sync.api import open_dataset
from support import drives
from support.foreign_bags import messages, run
from support.streets import BLANK, POINTS, Recording, ns


def exported(folder, images, encoding, intensities=(0, 0)):
    drive = Recording()
    for number, (image, values) in enumerate(zip(images, intensities, strict=True)):
        drive.cloud(number / 10, intensity=np.resize(values, len(POINTS)).astype("f4"))
        drive.image(number / 10, image, encoding=encoding)
    drive.info(0)
    notes = drives.export("kitti", folder / "out", drive.write(folder))["bags"][0]["notes"]
    files = sorted(folder.glob("out/training/image_2/*"))
    return [cv2.imread(str(file)) for file in files], " ".join(notes)


def test_grey_levels_mean_the_same_in_every_frame(tmp_path):
    cool = np.full(BLANK.shape[:2], 30_000, "u2")
    cool[0, :2] = 29_000, 31_000
    hot = cool.copy()
    hot[9, 9] = 34_100
    (first, second), said = exported(tmp_path, [cool, hot], "mono16")
    assert first[0, :3, 0].tolist() == second[0, :3, 0].tolist() == [0, 100, 50]
    assert second[9, 9, 0] == 255 and "from 29000 to 34100" in said


def test_twelve_bit_colour_keeps_its_hue(tmp_path):
    image = BLANK + np.array([3212, 1606, 803], "u2")
    (first, _), said = exported(tmp_path, [image, image], "rgb16")
    assert first[0, 0].tolist() == [50, 100, 200] and "from 0 to 4095" in said


def test_intensities_that_rise_later_keep_their_proportions(tmp_path):
    _, said = exported(tmp_path, [BLANK] * 2, "bgr8", [(0.5, 1), (64, 512, 6144)])
    written = np.fromfile(tmp_path / "out/training/velodyne/000001.bin", "f4").reshape(-1, 4)
    assert written[:3, 3].tolist() == [1 / 128, 1 / 16, 3 / 4] and "0 to 8192" in said


@pytest.mark.parametrize(
    ("values", "shares"), [((-63, -31, -15), [0, 0.5, 0.75]), ((-1, 0.25, 1), [0, 0.25, 1])]
)
def test_decibels_keep_their_order_and_a_mark_for_no_reading_is_zero(tmp_path, values, shares):
    exported(tmp_path, [BLANK] * 2, "bgr8", [values] * 2)
    written = np.fromfile(tmp_path / "out/training/velodyne/000001.bin", "f4").reshape(-1, 4)
    assert written[:3, 3].tolist() == shares


@pytest.mark.parametrize(
    ("image_format", "fed"),
    [
        ("rgb8; jpeg compressed rgb8", (200, 90, 0)),
        ("bgr8; png compressed rgb8", (200, 90, 0)),
        ("rgb8; jpeg compressed bgr8", (0, 90, 200)),
        ("jpeg", (0, 90, 200)),
    ],
)
def test_orange_stays_orange_in_either_channel_order(tmp_path, image_format, fed):
    drive = Recording()
    data = cv2.imencode(".png" if "png" in image_format else ".jpg", BLANK + np.uint8(fed))[1]
    drive.records.append(
        ("/cam/compressed", ns(0), messages().compressed(ns(0), image_format, data))
    )
    run("unpack", bag := drive.write(tmp_path), "-o", tmp_path / "out")
    pixels = [cv2.imread(str(next(tmp_path.glob("out/image/*/*"))))[0, 0]]
    for source in (bag, tmp_path / "out"):
        with open_dataset(source) as dataset:
            pixels.append(dataset[0].image()[0, 0])
    assert np.array(pixels, int) == pytest.approx(np.tile((0, 90, 200), (3, 1)), abs=3)


@pytest.mark.parametrize(
    ("second_frame", "first_share"), [("lidar", 100 / 8192), ("roof", 100 / 255)]
)
def test_one_sensor_has_one_scale_in_all_the_bags(tmp_path, second_frame, first_share):
    bags = []
    for top, grey, frame in ((100, 31_000, "lidar"), (6144, 34_100, second_frame)):
        drive, image = Recording(), np.full(BLANK.shape[:2], 29_000, "u2")
        image[0, 0] = grey
        drive.link(0, "lidar", "roof", np.eye(4), "/tf_static")
        drive.cloud(0, frame=frame, intensity=np.full(len(POINTS), top, "f4"))
        drive.image(0, image, encoding="mono16")
        drive.info(0)
        bags.append(drive.write(tmp_path / str(top)))
    drives.export("kitti", tmp_path / "out", *bags)
    clouds, images = (sorted(tmp_path.glob(f"out/training/{p}/*")) for p in ("velodyne", "image_2"))
    assert [np.fromfile(file, "f4")[3] for file in clouds] == pytest.approx([first_share, 0.75])
    assert [cv2.imread(str(file))[0, 0, 0] for file in images] == [100, 255]
