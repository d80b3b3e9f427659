"""Streams are made whole and then thinned, so the truth is what was taken away."""

import numpy as np
import pytest

from carla_sync.sync.clocks import Timing
from carla_sync.sync.losses import SequenceGaps, count_from_paired_topic, estimate

MS, S = 10**6, 10**9
EPOCH = 1_800_000_000 * S
SEEDS = range(20)


def steady(count, period_ms=100):
    return np.arange(count) * period_ms * MS


def timing(true_ns, errors_ns=0):
    return Timing(EPOCH + true_ns + np.asarray(errors_ns, np.int64), true_ns)


def missing(stream):
    return estimate(stream, stream.receive_ns[-1]).gaps.total()


def test_the_silence_to_the_end_is_a_gap():
    found = estimate(timing(steady(106)), 24 * S)
    assert (found.gaps, found.silent_after_ns) == ({EPOCH + 10_500 * MS: 135}, EPOCH + 10_500 * MS)
    assert not estimate(timing(steady(106)), 11 * S).gaps


def test_a_silence_is_measured_at_the_pace_of_a_simulation():
    stream = Timing(steady(100), steady(100) // 4)
    assert estimate(stream, stream.receive_ns[-1] + 2 * S).gaps.total() == 80


@pytest.mark.parametrize("share", [0.02, 0.3, 0.635, 0.85])
@pytest.mark.parametrize("jitter_ms", [0, 1, 3])
def test_losses_of_a_steady_stream_are_found_exactly(share, jitter_ms):
    for rng in map(np.random.default_rng, SEEDS):
        kept = steady(600)[rng.random(600) > share]
        errors_ns = rng.uniform(-1, 1, len(kept)) * jitter_ms * MS
        assert missing(timing(kept, errors_ns)) == (kept[-1] - kept[0]) // (100 * MS) + 1 - len(
            kept
        )


JITTERS = {
    "a fifth of a period": lambda rng: rng.uniform(-20, 20, 600),
    "nearly half a period": lambda rng: rng.uniform(-45, 45, 600),
    "normal": lambda rng: rng.normal(0, 25, 600),
    "stamped on a late arrival": lambda rng: rng.exponential(30, 600),
    "uneven steps": lambda rng: rng.uniform(-70, 70, 600).cumsum(),
    "in pairs": lambda rng: np.tile([0, -99], 300) + rng.uniform(0, 0.5, 600),
    "a stall and a burst": lambda _: np.r_[[0] * 300, 297, 198, 99, [0] * 297],
    "at random times": lambda rng: (rng.exponential(100, 600) - 100).cumsum(),
}


@pytest.mark.parametrize("kind", JITTERS)
def test_jitter_is_no_loss_and_hides_no_long_gap(kind):
    for rng in map(np.random.default_rng, range(8)):
        errors_ns = JITTERS[kind](rng) * MS
        assert missing(timing(steady(600), errors_ns)) == 0
        kept = np.r_[:100, 140:600]
        holed = timing(steady(600)[kept], errors_ns[kept])
        periods = (holed.stamps_ns[100] - holed.stamps_ns[99]) / (100 * MS)
        assert missing(holed) == pytest.approx(periods - 1, rel=0.2)


def test_a_clock_that_is_set_loses_nothing_and_a_restart_on_a_new_clock_does():
    for step_ns in (3600 * S, -3600 * S):
        assert missing(timing(steady(200), np.repeat([0, step_ns], 100))) == 0
    restarted = Timing(np.tile(steady(100), 2), np.r_[steady(100), 13 * S + steady(100)])
    assert missing(restarted) == 30


@pytest.mark.parametrize("count", [0, 1, 2])
def test_too_few_messages_give_no_estimate(count):
    assert not estimate(timing(steady(count)), 100 * S).gaps
    assert not estimate(Timing([0] * 50, steady(50)), 100 * S).gaps


def test_camera_info_gives_the_true_count():
    for rng in map(np.random.default_rng, SEEDS):
        errors_ns = rng.uniform(-15, 15, 600) * MS
        kept = np.sort(rng.choice(600, 219, replace=False))
        images, info = (
            timing(steady(600, 33)[kept], errors_ns[kept]),
            timing(steady(600, 33), errors_ns),
        )
        found = count_from_paired_topic(images, info, -S, 600 * 33 * MS + 600 * MS)
        assert found.known == found.gaps.total() == 381
        assert found.gaps.keys() <= {0, *images.stamps_ns.tolist()}


def test_what_camera_info_lacks_too_is_estimated_and_the_edges_are_not_counted():
    images = timing(steady(100)[np.r_[1:10, 12:50, 55:99]])
    info = timing(steady(100)[np.r_[:30, 31:50, 54:100]])
    found = count_from_paired_topic(images, info, 0, 9950 * MS)
    assert (found.gaps, found.known) == ({EPOCH + 900 * MS: 2, EPOCH + 4900 * MS: 5}, 3)


def test_a_camera_of_which_only_the_info_arrives():
    assert count_from_paired_topic(timing(steady(0)), timing(steady(50)), 0, 5 * S).known == 50


@pytest.mark.parametrize(
    "info", [timing(steady(1)), timing(steady(100), 7), timing(steady(10, 1000))]
)
def test_camera_info_with_stamps_or_a_rate_of_its_own_is_not_used_to_count_losses(info):
    found = count_from_paired_topic(timing(np.delete(steady(100), 41)), info, 0, 10 * S)
    assert (found.gaps.total(), found.known) == (1, 0)


@pytest.mark.parametrize(
    ("numbers", "missing"),
    [
        ([700, 701, 705, 706, 708], 4),  # what came before the first is not known
        ([700, 701, 1, 2, 4], 1),  # a restart
        ([700, 1, 2, 701, 703], 1),  # a visitor
        ([1, 2, 3, 1, 2, 3, 4, 6], 1),
    ],
)
def test_gaps_in_sequence_numbers(numbers, missing):
    gaps = SequenceGaps(is_late=True)
    for number in numbers:
        gaps.add(number, number * MS, 0)
    assert gaps.reported(has_rate=True) == (missing, missing, 0)


@pytest.mark.parametrize(
    ("numbers", "after_s", "is_late", "before_first", "total"),
    [
        (range(21, 50), 5, True, 20, 20),  # at 10 Hz it began 3 s into the recording
        (range(21, 50), 3, True, 20, 20),
        (range(41, 70), 3, True, 0, 0),  # and here a second before it
        ([*range(3, 50), *range(8, 20)], 5, True, 2, 2 + 7),
        ([9000], 5, True, 0, 0),  # one message has no rate
        (range(21, 50), 5, False, 0, 0),  # it sent 20 before the recording, and was then idle
        ([*range(21, 50), *range(8, 20)], 5, False, 0, 7),
    ],
)
def test_what_was_sent_before_a_driver_was_connected(
    numbers, after_s, is_late, before_first, total
):
    gaps = SequenceGaps(is_late=is_late)
    for at, number in enumerate(numbers):
        gaps.add(number, EPOCH + at * 100 * MS, after_s * S + at * 100 * MS)
    assert gaps.reported(has_rate=True) == (total, total, before_first)
    assert gaps.reported(has_rate=False) == (0, 0, 0)


def test_an_image_with_no_stamp_does_not_stretch_the_silence_of_a_dead_camera():
    images = timing(steady(100))
    images.stamps_ns[90] = 0
    found = count_from_paired_topic(images, timing(steady(100)), 0, 15_950 * MS)
    assert found.gaps[EPOCH + 9900 * MS] == pytest.approx(60, abs=1)


def test_a_restarted_driver_is_counted_wherever_its_numbers_resume():
    for rng in map(np.random.default_rng, range(200)):
        gaps, lost, time_ns = SequenceGaps(is_late=False), 0, 0
        lasts = []
        for life in range(3):
            first = int(rng.integers(1, 60)) if life else 1
            first += first - 1 in lasts  # that cannot be told from a driver that was idle
            first += first - 1 in lasts
            numbers = np.arange(first, first + rng.integers(10, 60))
            heard = np.delete(numbers, rng.integers(2, len(numbers) - 1, 3))
            for number in heard.tolist():
                sent_ns = time_ns + number * 100 * MS + int(rng.normal(0, 5 * MS))
                gaps.add(number, EPOCH + sent_ns, sent_ns)
            lasts.append(int(heard[-1]))
            lost += lasts[-1] - len(heard)
            time_ns = sent_ns + int(rng.uniform(1, 5) * S)
        assert gaps.reported(has_rate=True).total == lost


@pytest.mark.parametrize(
    ("number", "at_s", "with_rate", "without"),
    [(31, 3.1, 20, 20), (11, 60, 0, 0), (31, 6, 30, 20)],
    ids=["a full queue", "an idle driver", "a restart"],
)
def test_the_time_of_sending_tells_a_restart_from_a_gap(number, at_s, with_rate, without):
    gaps = SequenceGaps(is_late=False)
    sent = [(n, n * 100 * MS) for n in range(1, 11)]
    sent += [(number + n, round(at_s * S) + n * 100 * MS) for n in range(10)]
    for one, sent_ns in sent:
        gaps.add(one, EPOCH + sent_ns, sent_ns)
    assert gaps.reported(has_rate=True).total == with_rate
    assert gaps.reported(has_rate=False).total == without
