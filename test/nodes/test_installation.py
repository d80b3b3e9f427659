import json

import pytest

from support.ros import launch


@pytest.mark.quick
def test_the_built_package_records_a_run(start, tmp_path):
    start(*launch(rig="legacy_bev", duration=0.5, output="bag")).succeeds()
    sidecar = json.loads((tmp_path / "bag" / "metadata.json").read_text())
    assert (sidecar["status"], sidecar["sync"]["frames"]) == ("complete", 10)
