"""Calibration files, as other programs and our own commands read them."""

import numpy as np
import pytest
import yaml

from carla_sync.calibration.board.calibrate import BoardCalibration
from carla_sync.calibration.results import BeforeAfter, write_calibration
from carla_sync.calibration.rig.page import HEADER, table_row
from carla_sync.calibration.rig.parts import RigPart
from carla_sync.calibration.uncertainty import Uncertainty
from carla_sync.calibration.views import FrameLedger
from carla_sync.dataset.formats.extrinsics import read_extrinsics
from carla_sync.dataset.formats.intrinsics_files import read_intrinsics
from carla_sync.errors import BadInputError
from support.data import public_data
from support.drives import pose


def calibration(camera_frame="front", **fields):
    defaults = {
        "sensor_frame": camera_frame,
        "lidar_frame": "top",
        "sensor_from_lidar": np.eye(4),
        "uncertainty": Uncertainty(np.eye(6) * 1e-6),
        "held_out_centre_error_m": 0.01,
        "start": None,
        "plate_size_m": [0.9, 0.7],
        "plate_offset_m": [0, 0],
        "views": {},
        "left_out": {},
    }
    return BoardCalibration(**defaults | fields)


# Numbers in the core schema of YAML 1.2, and booleans in YAML 1.1.
@pytest.mark.parametrize("name", ["000007", "000008", "1e3", "0o17", "-.5", "1532.40", "y", "N"])
def test_a_name_that_looks_like_a_value_is_quoted(name):
    text = calibration(name, left_out={name: [name]}).file_text()
    scalars = [token for token in yaml.scan(text) if getattr(token, "value", None) == name]
    assert [token.plain for token in scalars] == [False] * 4
    assert yaml.safe_load(text)["left_out"] == {name: [name]}


def test_the_file_of_a_long_bag_can_be_read_back(tmp_path):
    ledger = FrameLedger([f"{frame:06}" for frame in range(150_001)])
    ledger.leave_out(range(150_001), "it is not needed")
    ledger.leave_out([149_999], "it is seen in part")
    write_calibration(file := tmp_path / "out.yaml", calibration(left_out=ledger.beside([7])))
    assert read_extrinsics(file).camera_frame == "front"
    content = yaml.safe_load(file.read_text())
    assert content["left_out_counts"] == {"it is not needed": 149_999, "it is seen in part": 1}
    assert content["left_out"]["it is seen in part"] == ["149999"]


def test_overlays_get_distinct_plain_names_and_are_never_overwritten(tmp_path):
    overlays = [BeforeAfter(name, b"before", b"after") for name in ("../a.png", "A png")]
    write_calibration(tmp_path / "out.yaml", calibration(overlays=overlays))
    assert {path.name for path in (tmp_path / "out_overlays").iterdir()} == {
        f"{name}_{when}.jpg" for name in ("a_png", "A_png_2") for when in ("before", "after")
    }
    with pytest.raises(BadInputError, match="never overwritten"):
        write_calibration(tmp_path / "out.yml", calibration())
    assert not (tmp_path / "out.yml").exists()


def test_another_tools_intrinsics_are_refused_with_the_layout_wanted():
    with pytest.raises(BadInputError, match=r"matrix K.*image_width.*equidistant"):
        read_intrinsics(public_data("checkerboard/acfr_vlp16/camera_info.yaml"))


@pytest.mark.parametrize("moved_m", [0, 0.03])
def test_a_rotation_of_a_camera_is_not_reported_as_a_move(moved_m):
    before, after = np.eye(4), pose(rotvec_deg=(0, 3, 0))
    before[:3, 3], after[:3, 3] = (0, 0, 2), (0, moved_m, 2)
    part = RigPart(name="front", kind="camera", topic="/front", frame_id="front")
    part.recorded = np.linalg.inv(before)
    part.take(calibration(sensor_from_lidar=np.linalg.inv(after)))
    row = dict(zip(HEADER, table_row(part), strict=True))
    assert (row["turned deg"], row["moved cm"]) == ("3.00", f"{100 * moved_m:.1f}")
