"""Streams are made whole and then thinned, so the truth is what was taken away."""

import numpy as np
import pytest

from carla_sync.sync.gaps import find_gaps

PERIOD_NS, COUNT = 33_333_333, 600
SEEDS = range(10)


def stalls(rng):
    """Now and then the driver is held up, and then catches up at some pace."""
    errors = rng.normal(0, 0.02, COUNT)
    for at in (100, 250, 400):
        errors[at : at + 15] += (rng.uniform(0.5, 4) - rng.uniform(0.3, 1) * np.arange(15)).clip(0)
    return errors


def on_ticks(rate_hz, tick_hz):
    numbers = np.arange(COUNT)
    return lambda _: -(-numbers * tick_hz // rate_hz) * rate_hz / tick_hz - numbers


# Each gives the stamps' errors, in periods.
MILD = {
    "none": lambda _: np.zeros(COUNT),
    "normal, 0.03": lambda rng: rng.normal(0, 0.03, COUNT),
    "normal, 0.1": lambda rng: rng.normal(0, 0.1, COUNT),
    "uniform, 0.15": lambda rng: rng.uniform(-0.15, 0.15, COUNT),
    "late, 0.1": lambda rng: rng.exponential(0.1, COUNT),
    "adding up, 0.03": lambda rng: rng.normal(0, 0.03, COUNT).cumsum(),
    "a rate that wanders": lambda _: 0.6 * np.sin(np.arange(COUNT) / 60),
    "30 Hz on ticks of 100 Hz": on_ticks(30, 100),
}
HEAVY = {
    "normal, 0.15": lambda rng: rng.normal(0, 0.15, COUNT),
    "normal, 0.2": lambda rng: rng.normal(0, 0.2, COUNT),
    "uniform, 0.25": lambda rng: rng.uniform(-0.25, 0.25, COUNT),
    "late, 0.2": lambda rng: rng.exponential(0.2, COUNT),
    "adding up, 0.1": lambda rng: rng.normal(0, 0.1, COUNT).cumsum(),
    "stalls": stalls,
}
HOPELESS = {
    "normal, 0.35": lambda rng: rng.normal(0, 0.35, COUNT),
    "uniform, 0.45": lambda rng: rng.uniform(-0.45, 0.45, COUNT),
    "adding up, 0.25": lambda rng: rng.normal(0, 0.25, COUNT).cumsum(),
    "at random times": lambda rng: (rng.exponential(1, COUNT) - 1).cumsum(),
    "in exact pairs": lambda _: np.tile([0, -0.99], COUNT // 2),
    "8 Hz on ticks of 20 Hz": on_ticks(8, 20),
    "12 Hz on ticks of 20 Hz": on_ticks(12, 20),
}
JITTERS = MILD | HEAVY | HOPELESS


def bursts(rng):
    lost = np.zeros(COUNT, bool)
    for at in rng.integers(5, COUNT - 30, 6):
        lost[at : at + rng.integers(2, 25)] = True
    return lost


LOSSES = {
    "one": lambda rng: np.arange(COUNT) == rng.integers(5, COUNT - 5),
    "every twentieth": lambda _: np.arange(COUNT) % 20 == 10,
    "5%": lambda rng: rng.random(COUNT) < 0.05,
    "30%": lambda rng: rng.random(COUNT) < 0.3,
    "70%": lambda rng: rng.random(COUNT) < 0.7,
    "bursts": bursts,
}


def trials(jitter, loss):
    """Gives the estimate and the truth for each step."""
    for rng in map(np.random.default_rng, SEEDS):
        stamps_ns = np.rint((np.arange(COUNT) + JITTERS[jitter](rng)) * PERIOD_NS).astype(np.int64)
        kept = np.flatnonzero(~loss(rng))
        yield find_gaps(np.diff(np.unique(stamps_ns[kept]))), np.diff(kept) - 1


@pytest.mark.parametrize("jitter", JITTERS)
def test_a_complete_stream_has_lost_nothing(jitter):
    for found, _ in trials(jitter, lambda _: np.zeros(COUNT, bool)):
        assert not found.missing.any()


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("jitter", MILD)
def test_under_mild_jitter_every_loss_is_counted(jitter, loss):
    for found, truth in trials(jitter, LOSSES[loss]):
        assert found.period_ns == pytest.approx(PERIOD_NS, rel=0.02)
        if jitter.startswith("late"):  # a stamp that is half a period late hides a loss beside it
            assert 0 <= truth.sum() - found.missing.sum() <= 1
        else:
            np.testing.assert_array_equal(found.missing, truth)


@pytest.mark.parametrize("loss", ["every twentieth", "5%", "30%", "bursts"])
@pytest.mark.parametrize("jitter", HEAVY)
def test_under_heavy_jitter_nearly_every_loss_is_counted(jitter, loss):
    for found, truth in trials(jitter, LOSSES[loss]):
        assert found.missing.sum() == pytest.approx(truth.sum(), rel=0.05, abs=2)


@pytest.mark.parametrize(
    ("stamps_ms", "missing"),
    [
        ([0, 100, 200, 500, 600, 790, 800, 900, 1100, 1200], [0, 0, 2, 0, 0, 0, 0, 1, 0]),
        ([0, 200, 300, 400, 600], [1, 0, 0, 1]),
        ([0, 100, 400], [0, 2]),
        ([0, 100, 200, 5200], [0, 0, 49]),
        ([0, 100, 200, 300, 400, 500, 600, 760], [0] * 7),
    ],
)
def test_a_few_stamps_are_enough_if_they_are_exact(stamps_ms, missing):
    assert find_gaps(np.diff(stamps_ms) * 10**6).missing.tolist() == missing


def test_a_driver_may_restart_at_any_phase():
    for rng in map(np.random.default_rng, SEEDS):
        down = rng.uniform(30, 31)
        periods = np.r_[:300, 300 + down + np.arange(300)] + rng.normal(0, 0.1, 600)
        found = find_gaps(np.diff(np.rint(periods * PERIOD_NS).astype(np.int64)))
        assert found.missing.sum() == found.missing[299] == pytest.approx(down, abs=1)


@pytest.mark.parametrize(
    ("jitter", "has_rate"), [("normal, 0.2", True), ("at random times", False)]
)
def test_events_have_no_rate(jitter, has_rate):
    assert {found.has_rate for found, _ in trials(jitter, bursts)} == {has_rate}


@pytest.mark.filterwarnings("error")
def test_steps_of_any_size_give_a_count_for_each():
    for rng in map(np.random.default_rng, range(300)):
        sizes_ns = (10 ** rng.uniform(0, 17, 3)).astype(np.int64)
        steps_ns = rng.choice(sizes_ns, rng.integers(2, 40))
        found = find_gaps(steps_ns)
        assert found.period_ns > 0 and found.missing.shape == steps_ns.shape
        assert found.missing.min() >= 0
