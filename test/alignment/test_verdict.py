"""Verdicts on real rigs."""

from types import SimpleNamespace

import numpy as np
import pytest

from carla_sync.alignment.camera_frames import CameraFrames
from carla_sync.alignment.verdict import Judgement, judge, rules_out_faults, unproven_delay_s
from carla_sync.dataset.cameras.projection import ProjectionOptions, Projector
from carla_sync.dataset.formats.extrinsics import read_extrinsics
from carla_sync.dataset.sources.opening import open_frames
from support.data import public_data
from support.drives import pose


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rig", "turn_deg"),
    [
        ("acfr_garage", (0, 0, 1)),
        ("ddad_camera_01", (0, 1, 0)),
        ("ddad_camera_05", (1, 0, 0)),
        ("sustech_front", (0, 0, 1)),
    ],
)
def test_a_published_mount_is_not_called_faulty_nor_a_turned_one_aligned(rig, turn_deg):
    folder = public_data(f"rigs/{rig}")
    options = ProjectionOptions(extrinsics=[read_extrinsics(folder / "published.yaml")])
    with open_frames(folder) as frames:
        camera = CameraFrames(frames, Projector(frames, options), "cam")
        published = camera.observe(camera.indices)
        turned = camera.observe(camera.indices, lambda mount: pose(rotvec_deg=turn_deg) @ mount)
    assert len(published) == len(turned) == len(frames)
    verdicts = {"aligned"} if "ddad" in rig else {"aligned", "undetermined"}
    assert judge(list(published.values())).verdict in verdicts
    assert judge(list(turned.values())).verdict in ("extrinsics", "undetermined")


@pytest.mark.parametrize(
    ("axis", "best", "deviation", "is_ruled_out"),
    [
        (2, np.radians(0.05), np.radians(0.1), True),
        (2, np.radians(0.15), np.radians(0.1), False),
        (4, 0.01, 0.02, True),
        (4, 0.03, 0.02, False),
        (6, -0.001, 0.002, True),
        (6, -0.001, 0.003, False),
    ],
)
def test_a_fault_is_ruled_out_only_three_deviations_away(axis, best, deviation, is_ruled_out):
    unit = np.eye(7)[axis]
    fit, covariance = SimpleNamespace(correction=best * unit), np.diag(deviation * unit) ** 2
    found = SimpleNamespace(
        best=fit, covariance=covariance, has_delay=True, can_fit_translation=True
    )
    assert rules_out_faults(Judgement("aligned", "", found)) is is_ruled_out
    assert not rules_out_faults(Judgement("undetermined", "", found))


@pytest.mark.parametrize(
    ("best_s", "has_delay", "expected_s"),
    [(-0.011, True, -0.011), (0.009, True, 0.009), (-0.006, True, 0), (-0.011, False, 0)],
)
def test_only_a_delay_as_large_as_a_fault_leaves_doubt(best_s, has_delay, expected_s):
    fit = SimpleNamespace(correction=best_s * np.eye(7)[6])
    assert unproven_delay_s(SimpleNamespace(best=fit, has_delay=has_delay)) == expected_s
