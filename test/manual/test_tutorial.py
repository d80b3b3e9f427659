import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.manual import tutorial_steps


@pytest.mark.slow
def test_the_steps_without_ros_record_view_export_and_score_a_drive(tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for commands in tutorial_steps(with_ros=False):
        done = subprocess.run(
            ["bash", "-ec", commands],
            cwd=tmp_path,
            env=os.environ | {"PATH": path},
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, commands + done.stdout + done.stderr

    assert json.loads((tmp_path / "drive/metadata.json").read_text())["status"] == "complete"
    assert (tmp_path / "drive.mp4").stat().st_size > 10_000
    # The rig records for 3 s at 10 Hz.
    assert len(list(tmp_path.glob("kitti/training/label_2/*.txt"))) == 30
    scores = json.loads((tmp_path / "segmentation_scores/scores.json").read_text())
    assert scores["frames"] == 30
    assert {name for name, iou in scores["iou"].items() if iou} == {"road", "building"}
