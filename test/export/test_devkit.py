import json
import os
import subprocess
from pathlib import Path

import cv2
import numpy as np
import pytest

from carla_sync.export.nuscenes.dataset import scene_names
from support.drives import export
from support.rigs import make_rig, sensor
from support.worlds import record

PYTHON = Path(__file__).parents[2] / ".envs/devkit/bin/python"


@pytest.mark.slow
@pytest.mark.devkit
@pytest.mark.skipif(not PYTHON.exists(), reason="nuscenes-devkit is absent; run `make test-devkit`")
def test_the_devkit_loads_renders_and_evaluates_two_scenes(street, tmp_path):
    # This radar looks at the sky, so its clouds are empty.
    radar = sensor("radar", {"range": 2}, pitch=60)
    sensors = sensor("lidar"), sensor("semantic_lidar"), sensor("rgb"), radar
    other = record(tmp_path / "other", make_rig(*sensors, sync={"reference": "lidar"}, seed=3))
    export("nuscenes", tmp_path / "set", other.folder, street.folder)
    program = Path(__file__).with_name("devkit_program.py")
    arguments = [PYTHON, "-I", program, tmp_path / "set", tmp_path]
    subprocess.run(arguments, check=True, env=os.environ | {"MPLBACKEND": "agg"})
    report = json.loads((tmp_path / "report.json").read_text())
    ours, theirs = np.transpose(report["counts"])
    assert report["scenes"] == 2 and len(ours) > 100 and (ours == theirs).all()
    assert {"car", "pedestrian"} <= report["aps"].keys()
    assert report["aps"] == pytest.approx(dict.fromkeys(report["aps"], 1))
    assert report["lists"] == {side: sorted(scene_names(side)) for side in ("train", "val")}
    assert min(report["poses"]) > 40 and report["test_samples"] == 1
    assert report["labelled_sweeps"] == 2 * 2 + 10
    # Most returns are from things that stand, seen from a vehicle that moves.
    relative, over_ground = np.median(report["radar_speeds"], axis=0)
    assert relative > 3 and over_ground < 0.1
    assert all(
        cv2.imread(str(tmp_path / f"{name}.png")).std() > 10 for name in ("sample", "points")
    )
    splits = json.loads((tmp_path / "set/v1.0-trainval/splits.json").read_text())
    assert (splits["custom_train"], splits["custom_val"]) == (["scene-0001"], ["scene-0003"])
