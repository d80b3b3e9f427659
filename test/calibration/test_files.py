"""Calibration files, as other programs and our own commands read them."""

import numpy as np
import pytest
import yaml

from carla_sync.calibration.views import Ledger
from carla_sync.dataset.extrinsics import Extrinsics, read_extrinsics
from carla_sync.dataset.intrinsics import read_intrinsics
from carla_sync.errors import BadInputError
from support.data import public_data


# Numbers in the core schema of YAML 1.2, and booleans in YAML 1.1.
@pytest.mark.parametrize("name", ["000007", "000008", "1e3", "0o17", "-.5", "1532.40", "y", "N"])
def test_a_name_that_looks_like_a_value_is_quoted(name):
    text = Extrinsics(np.eye(4), name).as_yaml(extra={"frames": [name], "views": {name: 0.5}})
    scalars = [token for token in yaml.scan(text) if getattr(token, "value", None) == name]
    assert [token.plain for token in scalars] == [False] * 3
    assert yaml.safe_load(text)["views"] == {name: 0.5}


def test_the_file_of_a_long_bag_can_be_read_back(tmp_path):
    ledger = Ledger({f"{frame:06}": "it is not needed" for frame in range(150_000)})
    ledger.left_out["149999"] = "it is seen in part"
    (file := tmp_path / "out.yaml").write_text(
        Extrinsics(np.eye(4), "front").as_yaml(extra=ledger.entries())
    )
    assert read_extrinsics(file).camera_frame == "front"
    content = yaml.safe_load(file.read_text())
    assert content["left_out_counts"] == {"it is not needed": 149_999, "it is seen in part": 1}
    assert content["left_out"]["it is seen in part"] == ["149999"]


def test_another_tools_intrinsics_are_refused_with_the_layout_wanted():
    with pytest.raises(BadInputError, match=r"matrix K.*image_width.*equidistant"):
        read_intrinsics(public_data("checkerboard/acfr_vlp16/camera_info.yaml"))
