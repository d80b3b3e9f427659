import pytest

from support import rigs
from support.foreign_bags import inspected, run


def test_against_shows_what_differs_between_two_bags(tmp_path):
    for name, channels in (("a", 16), ("b", 32)):
        sensors = rigs.sensor("lidar", {"channels": channels}, id=name), rigs.sensor("semantic")
        rig = rigs.write_rig(tmp_path / f"{name}.yaml", *sensors, duration=0.3)
        run("collect", rig, "--simulator", "builtin", "-o", tmp_path / name)
    comparison = inspected(tmp_path / "a", "--against", tmp_path / "b")["against"]["comparison"]
    pairs = {pair["topic"].split("/")[3]: pair for pair in comparison}
    lidar, semantic = (
        {m.pop("measure"): m for m in pairs[n]["measures"]} for n in ("a", "semantic")
    )
    assert pairs["a"]["other_topic"] == "/carla/ego_vehicle/b"
    assert lidar["channels"] == {"this": 16, "other": 32, "differs": True}
    assert lidar["rate (Hz)"] == {"this": 10, "other": 10, "differs": False}
    shares = [m["this"] for name, m in semantic.items() if name.startswith("share")]
    assert sum(shares) == pytest.approx(1, abs=1e-4)
    assert not any(measure["differs"] for measure in semantic.values())
    assert "differs" in run("inspect", tmp_path / "a", "--against", tmp_path / "b")
