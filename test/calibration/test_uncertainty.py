"""Deviations, undetermined directions and held-out errors, against hand arithmetic."""

import numpy as np
import pytest

from carla_sync.calibration.uncertainty import (
    HeldOut,
    Uncertainty,
    at_least,
    covariance_of_fit,
    is_improvement,
    jackknife_covariance,
)


def test_a_direction_with_no_information_is_undetermined():
    # Everything is measured to a thousandth, but of x and y only the sum.
    slopes = 1000 * np.vstack([np.eye(6)[[0, 1, 2, 5]], [0, 0, 0, 1, 1, 0]])
    uncertainty = Uncertainty(covariance_of_fit(slopes))
    (weak,) = uncertainty.undetermined
    assert weak.kind == "translation"
    assert abs(weak.axis @ [1, -1, 0]) == pytest.approx(2**0.5)
    assert uncertainty.rotation_deg == pytest.approx([0.0573] * 3, rel=1e-3)
    assert uncertainty.translation_m[2] == pytest.approx(0.001)


def test_held_out_means_and_their_jackknife():
    held_out = HeldOut([1.0, 2.0, 6.0], np.mean, lambda mean, value: abs(value - mean))
    assert held_out.errors.tolist() == [3, 1.5, 4.5]
    # The sample variance, 7, over the count.
    assert jackknife_covariance([[m] for m in held_out.models]).item() == pytest.approx(7 / 3)


def test_the_wider_covariance_wins_in_each_direction():
    assert at_least(np.diag([4.0, 1]), np.diag([1.0, 9])) == pytest.approx(np.diag([4, 9]))


@pytest.mark.parametrize(
    ("after", "improved"),
    [([1, 1.1, 0.9], True), ([0.2, 3.5, 1.9], False), ([2, 2, 2], False), ([3, 3, 3], False)],
)
def test_a_gain_must_be_more_than_chance(after, improved):
    assert is_improvement(np.full(3, 2.0), np.array(after)) is improved
