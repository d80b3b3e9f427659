"""Groups a bag's messages by timestamp into synchronised frames, and records why each other message
is left out."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from carla_sync.bags.bag import Topic
from carla_sync.dataset.lidars.partial_sweeps import PartialSweeps
from carla_sync.dataset.matching_options import Choice, Matching
from carla_sync.errors import BadInputError, CarlaSyncError, Note, Option
from carla_sync.results import Ledger
from carla_sync.sync import clocks
from carla_sync.sync.clocks import SAME_CLOCK_NS, Times, Timing, is_unset, stamp_fault
from carla_sync.sync.jumps import epochs
from carla_sync.sync.synchroniser import NO_MATCH, match

# These are the reasons why a message is in no frame. If several apply, the last one listed wins.
REASONS = (
    "not_matched",
    PARTIAL_SWEEP := "partial_sweep",
    DUPLICATE_STAMP := "duplicate_stamp",
    ZERO_STAMP := "zero_stamp",
    CLOCKS_APART := "clocks_apart",
    INCOMPLETE_FRAME := "incomplete_frame",
    OUTSIDE_WINDOW := "outside_window",
    SKIPPED_BY_EVERY := "skipped_by_every",
    UNDECODABLE := "undecodable",
)


class _SweepLedger(Ledger):
    """Records which messages of a LiDAR with partial sweeps are kept or left out. Callers give the
    indices of whole sweeps, and it marks every message that those were joined from."""

    def __init__(self, topic: Topic, sweeps: Sequence[range]) -> None:
        super().__init__(len(topic) + topic.unread, REASONS)
        self._sweeps = sweeps
        unused = np.setdiff1d(np.arange(len(topic)), self._messages(range(len(sweeps))))
        super().leave_out(unused, PARTIAL_SWEEP)
        super().leave_out(np.arange(len(topic), len(self)), OUTSIDE_WINDOW)

    def keep(self, numbers: ArrayLike) -> None:
        super().keep(self._messages(numbers))

    def leave_out(self, numbers: ArrayLike, reason: str) -> None:
        super().leave_out(self._messages(numbers), reason)

    def _messages(self, sweeps: ArrayLike) -> list[int]:
        return [number for sweep in np.ravel(sweeps) for number in self._sweeps[sweep]]


class Timeline:
    """Holds the times of one topic's messages, in arrays with an entry for each message. A sweep
    that is joined from several messages counts as one."""

    def __init__(
        self, choice: Choice, topic: Topic, sweep_shift_ns: int, parts: PartialSweeps | None = None
    ) -> None:
        if parts:
            self.ledger: Ledger = _SweepLedger(topic, parts.sweeps)
            topic = parts.joined_topic(topic)
        else:
            self.ledger = Ledger(len(topic) + topic.unread, REASONS)
            self.ledger.leave_out(np.arange(len(topic), len(self.ledger)), OUTSIDE_WINDOW)
        self.choice, self.stream, self.sweep_shift_ns = choice, choice.stream, sweep_shift_ns
        self.topic, self.name, self.arrival_ns = topic, choice.stream.name, topic.arrival_ns
        self.is_required = not (choice.stream.optional or choice.is_undecided)
        stamps_ns = topic.receive_ns if choice.on_receive_time else topic.timing.stamps_ns
        self.stamps_ns = clocks.as_times(stamps_ns)
        is_on_stamps = not (choice.on_receive_time or choice.is_undecided)
        if is_on_stamps and (fault := stamp_fault(topic.timing)):
            raise BadInputError(
                f"{topic.name} cannot be matched by timestamp, as {fault.cause}; use its receive "
                "time instead.",
                Option("receive_time", topic.name),
            )
        # The times that it is matched on.
        self.keys_ns = self.stamps_ns + self.stream.offset_ns + sweep_shift_ns
        # Converters copy the stamps into the receive times, which then say nothing of its clock.
        self.has_receive_times = not np.array_equal(topic.receive_ns, topic.timing.stamps_ns)
        unset = is_unset(self.stamps_ns)
        self.stamped = np.flatnonzero(~unset)
        self.ledger.leave_out(np.flatnonzero(unset), ZERO_STAMP)

    def timing(self, messages: Times) -> Timing:
        return Timing(self.keys_ns[messages], self.arrival_ns[messages])


class Matches:
    """Pairs each topic's messages by timestamp with the messages of the reference topic, which is
    the first timeline."""

    def __init__(
        self, timelines: Sequence[Timeline], matching: Matching, threshold_ns: int
    ) -> None:
        self.timelines, self.threshold_ns = timelines, threshold_ns
        self.reference, *self.others = timelines
        self.warnings: list[Note] = []
        matched = self._match()
        kept = self._keep(matched, matching)
        # By stream, the number of its message in each frame, or NO_MATCH.
        self.messages = {name: messages[kept] for name, messages in matched.items()}

    def _match(self) -> dict[str, Times]:
        self._stretches = stretches = [
            {line.name: line.stamped[cuts[line.name]] for line in self.timelines}
            for cuts in epochs({line.name: line.timing(line.stamped) for line in self.timelines})
        ]
        if len(stretches) > 1:
            sentence = (
                f"Clock jumps cut the bag into {len(stretches)} stretches, and messages are "
                "synchronised only within a stretch; `carla-sync inspect` shows where the clock "
                "jumps."
            )
            self.warnings.append(Note("clock-jumps", sentence))
        self._separate_clocks(stretches)
        parts: dict[str, list[Times]] = {line.name: [] for line in self.timelines}
        for stretch in stretches:
            keys_ns = {line.name: line.keys_ns[stretch[line.name]] for line in self.timelines}
            for name, chosen in match(keys_ns, self.reference.name, self.threshold_ns).items():
                parts[name].append(np.append(stretch[name], NO_MATCH)[chosen])
            for line in self.others:
                _, firsts = np.unique(keys_ns[line.name], return_index=True)
                line.ledger.leave_out(np.delete(stretch[line.name], firsts), DUPLICATE_STAMP)
        return {name: np.concatenate(messages) for name, messages in parts.items()}

    def _separate_clocks(self, stretches: list[dict[str, Times]]) -> None:
        """Leaves out a topic's messages wherever its clock differs from the reference topic's,
        since stamps of different clocks can coincide and would pair the wrong messages. Each of
        `stretches` is a part of the bag between clock jumps. Raises BadInputError if the clocks
        agree in none of them."""
        reference, refused = self.reference, {}
        for line in self.others:
            if (
                line.choice.trusts_clock
                or line.choice.is_undecided
                or reference.choice.trusts_clock
            ):
                continue
            if not (line.has_receive_times or reference.has_receive_times):
                continue
            shared = [s for s in stretches if len(s[line.name]) and len(s[reference.name])]
            offsets_ns = [
                clocks.offset_ns(line.timing(s[line.name]), reference.timing(s[reference.name]))
                for s in shared
            ]
            apart = [pair for pair in zip(offsets_ns, shared, strict=True) if _is_apart(pair[0])]
            if not apart:
                continue
            offset_ns = max(apart, key=lambda pair: len(pair[1][line.name]))[0]
            if len(apart) == len(shared):
                refused[line] = offset_ns
            for _, stretch in apart:
                line.ledger.leave_out(stretch[line.name], CLOCKS_APART)
                stretch[line.name] = stretch[line.name][:0]
            apart_there = _describe(line, offset_ns, reference)
            sentence = (
                f"For part of the bag, {apart_there}, so its messages in that part are left out."
            )
            self.warnings.append(Note("clocks-apart", sentence))
        if refused:
            raise self._refusal(refused)

    def _refusal(self, offsets_ns: Mapping[Timeline, int]) -> BadInputError:
        reference = self.reference
        causes = "; ".join(
            f"{_describe(line, offset, reference)} ({_extent(line)})"
            for line, offset in offsets_ns.items()
        )
        # Correct the reference if it is the one that left the recorder's clock.
        first_ns = next(iter(offsets_ns.values()))
        if (
            len(offsets_ns) == len(self.others)
            and not any(_is_apart(offset - first_ns) for offset in offsets_ns.values())
            and not _is_apart(clocks.offset_ns(reference.timing(reference.stamped)) + first_ns)
        ):
            offsets_ns = {reference: -first_ns}
        fixes = {
            line.stream.topic: cancelling_offset_ns(offset - line.stream.offset_ns)
            for line, offset in offsets_ns.items()
        }
        return BadInputError(
            "The clocks differ, judged by receive time, so the wrong messages would be paired: "
            f"{causes}, while the reference has {_extent(reference)}. Add the suggested offset, "
            "which corrects all but the unknown transport delay, or give an offset of 0 to use "
            "the stamps as they are.",
            Option("offsets_ns", fixes),
        )

    def _keep(self, matched: Mapping[str, Times], matching: Matching) -> Times:
        reference, references = self.reference, matched[self.reference.name]
        is_complete = np.ones(len(references), bool)
        for line in (line for line in self.others if line.is_required):
            is_complete &= matched[line.name] != NO_MATCH
        if not is_complete.any():
            raise self._why_no_frames(matched)
        elapsed_ns = reference.arrival_ns[references] - reference.arrival_ns[reference.stamped[0]]
        in_window = matching.in_window(elapsed_ns)
        wanted = np.flatnonzero(is_complete & in_window)
        if not len(wanted):
            raise CarlaSyncError(
                f"No complete frame lies in the time window; {reference.stream} lasts "
                f"{elapsed_ns.max() / 1e9:.3f} s, so change the window's start or end.",
                *map(Option, ("start_ns", "end_ns")),
            )
        kept = wanted[:: matching.every]
        for reason, frames in (
            (INCOMPLETE_FRAME, ~is_complete),
            (OUTSIDE_WINDOW, ~in_window),
            (SKIPPED_BY_EVERY, np.setdiff1d(wanted, kept)),
        ):
            for line in self.timelines:
                messages = matched[line.name][frames]
                line.ledger.leave_out(messages[messages != NO_MATCH], reason)
        return kept

    def _why_no_frames(self, matched: Mapping[str, Times]) -> CarlaSyncError:
        reference = self.reference
        required = [line for line in self.others if line.is_required]
        if not required:
            return CarlaSyncError(f"No frames: {reference.stream} has no message with a time.")
        unmatched = [line for line in required if (matched[line.name] == NO_MATCH).all()]
        causes = [f"{reference.stream} has {_extent(reference)}"]
        for line in unmatched or required:
            gaps_ns = self._frame_gaps_ns([line], {})
            if unmatched and len(gaps_ns) and not _is_apart(gaps_ns[0]):
                causes.append(f"{line.stream} is at least {gaps_ns[0] / 1e6:.3g} ms away")
            else:
                causes.append(f"{line.stream} has {_extent(line)}")
        start = f"No frame is complete within {self.threshold_ns / 1e6:g} ms: {'; '.join(causes)}."
        fewer = Option("topics"), Option("optional")
        if not len(gaps_ns := self._frame_gaps_ns(required, {})):
            return CarlaSyncError(
                f"{start} These topics never all have a message at the same time; choose fewer "
                "topics, or make some optional.",
                *fewer,
            )
        # The smallest gap would complete only one frame. This allows for jitter, but not for the
        # frames that a slow sensor has no message for, or whose message was lost.
        best_ns = gaps_ns[: min(len(line.stamped) for line in required)]
        needed_ms = -(-int(best_ns[best_ns <= 2 * best_ns[0]].max()) // 10**6)
        start += f" Complete frames need a threshold of {needed_ms:,} ms"
        shifts_ns = {line: self._clock_correction_ns(line) for line in unmatched}
        # Several small offsets would only make up for sensors that fire at different times.
        is_first_try = len(unmatched) == 1 and not unmatched[0].stream.offset_ns
        is_clock_fault = is_first_try or _is_apart(gaps_ns[0])
        if is_clock_fault and self._frame_gaps_ns(required, shifts_ns)[0] <= self.threshold_ns:
            offsets_ns = {t.stream.topic: t.stream.offset_ns + ns for t, ns in shifts_ns.items()}
            return CarlaSyncError(
                f"{start}; raise the threshold, or if the clock of {' and '.join(offsets_ns)} is "
                "off, give the suggested offset in place of any that you gave.",
                Option("threshold_ns"),
                Option("offsets_ns", offsets_ns),
            )
        return CarlaSyncError(
            f"{start}; raise the threshold, or choose fewer topics, or make some optional.",
            *fewer,
            Option("threshold_ns", needed_ms * 10**6),
        )

    def _frame_gaps_ns(
        self, required: Sequence[Timeline], shifts_ns: Mapping[Timeline, int]
    ) -> Times:
        """Returns, in ascending order, the threshold that each frame needs to have a message of
        every required topic, once these shifts are added to the topics' times. A frame for which no
        threshold is enough is left out."""
        reference, found = self.reference, []
        for stretch in self._stretches:
            if all(len(stretch[line.name]) for line in (reference, *required)):
                times_ns = reference.keys_ns[stretch[reference.name]]
                gaps_ns = [
                    _gaps_ns(line.keys_ns[stretch[line.name]] + shifts_ns.get(line, 0), times_ns)
                    for line in required
                ]
                found.extend(np.max(gaps_ns, axis=0))
        return np.sort(np.array(found, np.int64))

    def _clock_correction_ns(self, line: Timeline) -> int:
        """Estimates what must be added to a topic's times to put them on the reference's clock."""
        reference = self.reference
        own_ns, other_ns = (t.keys_ns[t.stamped] for t in (line, reference))
        is_far = _is_apart(_gaps_ns(own_ns, other_ns).min())
        if is_far and not (line.has_receive_times or reference.has_receive_times):
            return int(other_ns.min() - own_ns.min())
        return -clocks.offset_ns(*(t.timing(t.stamped) for t in (line, reference)))


def _gaps_ns(stamps_ns: Times, times_ns: Times) -> Times:
    """Returns how far each of the times is from the nearest of the stamps."""
    stamps_ns = np.sort(stamps_ns)
    after = np.searchsorted(stamps_ns, times_ns)
    neighbours_ns = stamps_ns[np.clip([after - 1, after], 0, len(stamps_ns) - 1)]
    return clocks.as_times(abs(neighbours_ns - times_ns).min(axis=0))


def cancelling_offset_ns(ahead_ns: int) -> int:
    """Returns the offset that corrects a clock which is this far ahead by receive time. It is
    exactly the TAI-UTC shift if that fits, and is otherwise rounded to milliseconds."""
    if clocks.is_tai_shift(ahead_ns):
        return clocks.TAI_MINUS_UTC_NS * (-1 if ahead_ns > 0 else 1)
    return -round(int(ahead_ns), -6)


def _is_apart(offset_ns: int) -> bool:
    return abs(offset_ns) > SAME_CLOCK_NS


def _describe(line: Timeline, offset_ns: int, reference: Timeline) -> str:
    side = "ahead of" if offset_ns > 0 else "behind"
    tai = ", the 37 s between TAI and UTC" if clocks.is_tai_shift(offset_ns) else ""
    return f"{line.stream} is {abs(offset_ns) / 1e9:,.3f} s {side} {reference.stream}{tai}"


def _extent(line: Timeline) -> str:
    stamps_ns = line.stamps_ns[line.stamped]
    if not len(stamps_ns):
        return "no stamps"
    if len(stamps_ns) == 1:
        return f"one message, at {stamps_ns[0] / 1e9:.3f} s"
    return f"stamps {stamps_ns.min() / 1e9:.3f} to {stamps_ns.max() / 1e9:.3f} s"
