"""All that `colcon test` runs. It may do so on the system's Python, so this imports nothing that
pip installs."""

import json

from support.ros import launch


def test_the_built_package_records_a_run(start, tmp_path):
    start(*launch(rig="legacy_bev", duration=0.5, output="bag")).succeeds()
    sidecar = json.loads((tmp_path / "bag" / "metadata.json").read_text())
    assert (sidecar["status"], sidecar["sync"]["frames"]) == ("complete", 10)
