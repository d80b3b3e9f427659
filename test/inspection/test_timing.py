import numpy as np
import pytest

from support.findings import only_finding
from support.foreign_bags import CAMERA, LIDAR, T0, S, drive, steady


@pytest.mark.parametrize(
    ("code", "spoil", "figures"),
    [
        ("zero-stamps", lambda t: t * 0, {"severity": "error"}),
        (
            "zero-stamps",
            lambda t: t * (np.arange(60) % 20 > 0),
            {"severity": "warning", "count": 3},
        ),
        ("constant-stamps", lambda t: t * 0 + T0, {}),
        ("constant-stamps", lambda t: t // S * S, {}),
        ("stamp-unit", lambda t: t // 1000, {}),
        ("stamp-unit", lambda t: (t - T0 + S) * 1000, {}),
        ("stamp-unit", lambda t: t // S * S + t % S // 1000, {}),
        ("time-jump", lambda t: t - (np.arange(60) >= 40) * 2 * S, {"step_s": -2, "at_s": 4}),
        ("time-jump", lambda t: t + (np.arange(60) >= 40) * S // 2, {"step_s": 0.5, "at_s": 4}),
    ],
)
def test_bad_stamps_give_one_finding(tmp_path, code, spoil, figures):
    stamps_ns, receive_ns = steady(10, 6)
    finding = only_finding(
        tmp_path, drive({LIDAR: steady(10, 6), CAMERA: (spoil(stamps_ns), receive_ns)})
    )
    assert ({"code": code, "topic": CAMERA} | figures).items() <= finding.items()


def test_gaps_count_the_missing_messages(tmp_path):
    camera = [np.delete(times, [5, 20, 21, 22, *range(40, 70)]) for times in steady(20, 6)]
    finding = only_finding(tmp_path, drive({LIDAR: steady(10, 6), CAMERA: camera}))
    assert (finding["code"], finding["count"]) == ("gaps", 34)
