"""Stamps and poses in a folder made by hand."""

import cv2
import numpy as np
import pytest
import yaml

from carla_sync.api import BadInputError, LossWarning, open_dataset
from carla_sync.dataset.sources.folder_times import read_poses
from support import drives
from support.foreign_bags import run
from support.streets import BLANK, POINTS, K, error_px, mounted, ns, pixels_of, straight

SPELLINGS = {
    "seconds": lambda stamp_ns, name: f"{stamp_ns // 10**9}.{stamp_ns % 10**9:09d}",
    "nanoseconds": lambda stamp_ns, name: f"{stamp_ns}",
    "dates": lambda stamp_ns, name: f"2023-11-14 22:13:20.{stamp_ns % 10**9:09d}",
    "with names": lambda stamp_ns, name: f"{stamp_ns},data/{name}",
}


def by_hand(folder, images_s, spelling="seconds"):
    for kind, times_s in (("pointcloud", (0, 0.1, 0.2)), ("image", images_s)):
        (place := folder / kind / "front").mkdir(parents=True)
        lines = ["# stamps"]
        for number, time_s in enumerate(times_s):
            if kind == "image":
                cv2.imwrite(str(file := place / f"{number}.png"), BLANK)
            else:
                np.c_[POINTS, np.ones(len(POINTS))].astype("f4").tofile(
                    file := place / f"{number}.bin"
                )
            lines.append(SPELLINGS[spelling](ns(time_s), file.name))
        (place / "timestamps.txt").write_text("\r\n".join(lines))
    (folder / "calibration").mkdir()
    (folder / "calibration/lens.yaml").write_text(yaml.safe_dump({"camera_matrix": K.tolist()}))
    poses = (f"{1_700_000_000 + s} {9 * s} 0 0 0 0 0 1\n" for s in (0, 0.25, 0.5))
    (folder / "poses.txt").write_text("".join(poses))
    return drives.extrinsics_file(folder / "e.yaml", mounted())


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_stamps_and_poses_compensate_the_motion(tmp_path, spelling):
    file = by_hand(tmp_path, (0.03, 0.13, 0.23), spelling)
    assert error_px(tmp_path, pixels_of(mounted(straight)), 1, extrinsics=file) < 1e-3


@pytest.mark.parametrize(
    "text",
    [
        "# ground truth of the run on 5 May, from a total station\n2 1 2 3 0 0 0.6 0.8",
        "# format: time x y z qw qx qy qz\n# made by hand\n2 1 2 3 0.8 0 0 0.6",
        "Poses\n\nqx;qy;qz;qw;tx;ty;tz;timestamp;quality\n0;0;0.6;0.8;1;2;3;2;good",
        "#timestamp [ns], p_RS_R_x [m], p_RS_R_y [m], p_RS_R_z [m], q_RS_w [], q_RS_x [], "
        "q_RS_y [], q_RS_z [], v_RS_R_x [m s^-1]\n2,1,2,3,0.8,0,0,0.6,9",
    ],
    ids=["prose", "w first", "a spreadsheet", "EuRoC"],
)
def test_a_header_gives_the_order_of_a_poses_columns(tmp_path, text):
    (path := tmp_path / "poses.txt").write_text(text)
    track = read_poses(path, "")
    assert track.stamps_ns.tolist() == [2 * 10**9]
    assert track.xyz_xyzw.tolist() == [[1, 2, 3, 0, 0, 0.6, 0.8]]


def test_streams_of_different_rates_pair_by_time(tmp_path):
    by_hand(tmp_path, np.arange(12) / 50 + 0.001)
    with pytest.warns(LossWarning, match="nearest stamp"), open_dataset(tmp_path) as dataset:
        stamps_ns = [list(frame.stamps_ns.values()) for frame in dataset]
    assert stamps_ns == [[ns(time_s), ns(time_s + 0.001)] for time_s in (0, 0.1, 0.2)]


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("image/front/timestamps.txt", "1.0\n2.0", "2 stamps for 3 files"),
        ("image/front/timestamps.txt", "1.0\nnan\n3.0", "line 2: 'nan' is not a stamp"),
        ("poses.txt", "1 0 0 0 0 1 0 0 0 0 1 0", "line 1 is not a pose in TUM's format"),
        ("image/front/timestamps.txt", "1.7E+18\n" * 3, "only 1 distinct stamp in 3 lines"),
        ("image/front/timestamps.txt", "0,0\n0,1\n0,2", "with a decimal point"),
        ("poses.txt", "# none yet", "holds no pose"),
        ("poses.txt", "1 \u22122 0 0 0 0 0 1", "'\u22122' is not a number"),
        ("poses.txt", "t e n u w i j k\n1 0 0 0 1 0 0 0", "has w where TUM's format has qx"),
        ("pointcloud/front/3.ply", "ply", "3.ply cannot be used"),
        ("calibration/notes.txt", "Taken in May.", "notes.txt cannot be used"),
        ("image/front/0.tif", "", "0.tif cannot be used"),
    ],
)
def test_what_cannot_be_used_is_named(tmp_path, file, text, cause):
    extrinsics = by_hand(folder := tmp_path / "in", (0, 0.1, 0.2))
    (folder / file).write_text(text)
    said = run("overlay", folder, "-o", tmp_path / "out", "--extrinsics", extrinsics, code=None)
    assert cause in said


STAMPS_NS = [ns(0.05 + number / 10) for number in range(12)]
WORDS = ["left", "straight", "right", "stop"] * 3


def stamped_folder(folder, names, lines_ns):
    (top := folder / "pointcloud/top").mkdir(parents=True)
    for name in names:
        np.save(top / f"{name}.npy", POINTS)
    (top / "timestamps.txt").write_text("\n".join(map(str, lines_ns)))
    return folder


@pytest.mark.parametrize(
    "name",
    [
        lambda number, at_ns: f"{at_ns // 10**9}_{at_ns % 10**9}",
        lambda number, at_ns: f"{at_ns // 10**9}.{at_ns % 10**9}",
        lambda number, at_ns: f"scan_{at_ns / 10**9:.2f}",
        lambda number, at_ns: f"t{(number + 1) / 20}",
        lambda number, at_ns: f"{number:06d}_{WORDS[number]}",
        lambda number, at_ns: f"run{number // 5}_frame{number % 5 * 4}",
        lambda number, at_ns: f"9.59.{number * 5}",
    ],
)
def test_names_of_different_lengths_go_in_natural_order(tmp_path, name):
    names = [name(*pair) for pair in enumerate(STAMPS_NS)]
    with open_dataset(stamped_folder(tmp_path, names, STAMPS_NS)) as dataset:
        assert [(f.name, f.stamps_ns["top"]) for f in dataset] == [
            *zip(names, STAMPS_NS, strict=True)
        ]


def test_stamps_show_that_the_lines_follow_a_plain_sort(tmp_path):
    by_name = {str(number): at_ns for number, at_ns in enumerate(STAMPS_NS)}
    folder = stamped_folder(tmp_path, by_name, [by_name[name] for name in sorted(by_name)])
    with open_dataset(folder) as dataset:
        assert [(f.name, f.stamps_ns["top"]) for f in dataset] == list(by_name.items())


@pytest.mark.parametrize(
    "names", [[f"{word}_{n}" for n, word in enumerate(WORDS)], [f"7.{n}" for n in range(1, 13)]]
)
def test_names_that_allow_two_orders_are_refused(tmp_path, names):
    with pytest.raises(BadInputError, match="comes first"):
        open_dataset(stamped_folder(tmp_path, names, STAMPS_NS))
