import json
import os

from support.manual import ROOT, tutorial_steps


def test_the_ros_steps_score_the_example_detector(start, tmp_path, monkeypatch):
    from ament_index_python.packages import get_package_prefix

    # The tutorial's pip install puts carla-sync on the path. Here only colcon has installed it.
    programs = f"{get_package_prefix('carla_sync')}/lib/carla_sync"
    monkeypatch.setenv("PATH", programs + os.pathsep + os.environ["PATH"])
    (tmp_path / "src").mkdir()
    (tmp_path / "src/carla_sync").symlink_to(ROOT)
    write_rig = tutorial_steps(with_ros=False)[0]
    script = "\n".join([write_rig, *tutorial_steps(with_ros=True)])
    assert start("bash", "-ec", script).wait(timeout_s=300) == 0
    scores = json.loads((tmp_path / "detection_scores/scores.json").read_text())
    assert (scores["frames"], scores["frames_without_answer"]) == (30, 0)
    assert scores["ap"]["car"] > 0.2
