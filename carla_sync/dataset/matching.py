"""Which messages make each frame, and why every other message is in none."""

import shlex
from collections.abc import Mapping
from enum import IntEnum
from typing import Any

import numpy as np

from carla_sync.dataset.selection import Choice, Matching, Selection
from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.sync import clocks
from carla_sync.sync.clocks import SAME_CLOCK_NS, Times, Timing, is_unset, stamp_fault
from carla_sync.sync.jumps import epochs
from carla_sync.sync.synchroniser import NO_MATCH, match


class Fate(IntEnum):
    """Of a message. One that serves several frames takes the highest."""

    NOT_MATCHED = 0
    DUPLICATE_STAMP = 1
    ZERO_STAMP = 2
    CLOCKS_APART = 3
    INCOMPLETE_FRAME = 4
    OUTSIDE_WINDOW = 5
    SKIPPED_BY_EVERY = 6
    UNDECODABLE = 7
    EXPORTED = 8


class Track:
    """One topic's part in the matching. Arrays are by message."""

    def __init__(self, choice: Choice, sweep_shift_ns: int) -> None:
        topic = choice.topic
        self.choice = choice
        self.name = topic.name
        self.sweep_shift_ns = sweep_shift_ns
        stamps_ns = topic.receive_ns if choice.on_receive_time else topic.timing.stamps_ns
        self.stamps_ns = clocks.as_times(stamps_ns)
        if not choice.on_receive_time and (fault := stamp_fault(topic.timing)):
            raise BadInputError(
                f"{self.name} cannot be matched, as {fault.cause}; add --receive-time "
                f"{shlex.quote(self.name)} to use the time of recording instead."
            )
        self.keys_ns = self.stamps_ns + (choice.offset_ns or 0) + sweep_shift_ns
        unset = is_unset(self.stamps_ns)
        self.fates = np.where(unset, Fate.ZERO_STAMP, Fate.NOT_MATCHED).astype(np.uint8)
        self.stamped = np.flatnonzero(~unset)

    def timing(self, messages: Times) -> Timing:
        return Timing(self.keys_ns[messages], self.choice.topic.arrival_ns[messages])

    def mark(self, messages: Times, fate: Fate) -> None:
        messages = messages[messages != NO_MATCH]
        self.fates[messages] = np.maximum(self.fates[messages], fate)


class Alignment:
    def __init__(
        self, selection: Selection, matching: Matching, sweep_shifts_ns: Mapping[str, int]
    ) -> None:
        self.threshold_ns = selection.threshold_ns
        self.tracks = [Track(c, sweep_shifts_ns.get(c.topic.name, 0)) for c in selection.choices]
        self.reference, *self.others = self.tracks
        self.warnings: list[str] = []
        matched = self._match()
        kept = self._keep(matched, matching)
        # By topic, the number of its message in each frame, or NO_MATCH.
        self.messages = {name: messages[kept] for name, messages in matched.items()}

    def _match(self) -> dict[str, Times]:
        stretches = [
            {track.name: track.stamped[cuts[track.name]] for track in self.tracks}
            for cuts in epochs({track.name: track.timing(track.stamped) for track in self.tracks})
        ]
        if len(stretches) > 1:
            self.warnings.append(
                f"Clock jumps cut the bag into {len(stretches)} stretches, and nothing is matched "
                "across them; `carla-sync inspect` shows where."
            )
        self._separate_clocks(stretches)
        parts: dict[str, list[Times]] = {track.name: [] for track in self.tracks}
        for stretch in stretches:
            keys_ns = {track.name: track.keys_ns[stretch[track.name]] for track in self.tracks}
            for name, chosen in match(keys_ns, self.reference.name, self.threshold_ns).items():
                parts[name].append(np.append(stretch[name], NO_MATCH)[chosen])
            for track in self.others:
                _, firsts = np.unique(keys_ns[track.name], return_index=True)
                track.mark(np.delete(stretch[track.name], firsts), Fate.DUPLICATE_STAMP)
        return {name: np.concatenate(messages) for name, messages in parts.items()}

    def _separate_clocks(self, stretches: list[dict[str, Times]]) -> None:
        """Streams on different clocks can overlap in range, and would pair wrongly. They sit
        out a stretch in which they differ, and are refused if they never agree."""
        reference, refused = self.reference, {}
        for track in self.others:
            if 0 in (track.choice.offset_ns, reference.choice.offset_ns):
                continue
            shared = [s for s in stretches if len(s[track.name]) and len(s[reference.name])]
            offsets_ns = [
                clocks.offset_ns(track.timing(s[track.name]), reference.timing(s[reference.name]))
                for s in shared
            ]
            apart = [pair for pair in zip(offsets_ns, shared, strict=True) if _is_apart(pair[0])]
            if not apart:
                continue
            offset_ns = max(apart, key=lambda pair: len(pair[1][track.name]))[0]
            if len(apart) == len(shared):
                refused[track] = offset_ns
            for _, stretch in apart:
                track.mark(stretch[track.name], Fate.CLOCKS_APART)
                stretch[track.name] = stretch[track.name][:0]
            self.warnings.append(
                f"For part of the bag, {_describe(track, offset_ns, reference)}, and is not "
                "matched there."
            )
        if refused:
            raise BadInputError(self._refusal(refused))

    def _refusal(self, offsets_ns: Mapping[Track, int]) -> str:
        reference = self.reference
        causes = "; ".join(
            f"{_describe(track, offset, reference)} ({_extent(track)})"
            for track, offset in offsets_ns.items()
        )
        # Correct the reference if it is the one that left the recorder's clock.
        first_ns = next(iter(offsets_ns.values()))
        if (
            len(offsets_ns) == len(self.others)
            and not any(_is_apart(offset - first_ns) for offset in offsets_ns.values())
            and not _is_apart(clocks.offset_ns(reference.timing(reference.stamped)) + first_ns)
        ):
            offsets_ns = {reference: -first_ns}
        fixes = " ".join(
            offset_option(track.name, offset, track.choice.offset_ns or 0)
            for track, offset in offsets_ns.items()
        )
        return (
            f"The clocks differ, judged by receive time, so pairs would be wrong: {causes}, while "
            f"the reference has {_extent(reference)}. Add {fixes} to correct this, up to the "
            "unknown transport delay, or give an offset of 0 to match the stamps as they are."
        )

    def _keep(self, matched: Mapping[str, Times], matching: Matching) -> Times:
        references = matched[self.reference.name]
        fates = np.full(len(references), Fate.EXPORTED, np.uint8)
        for track in self.others:
            if not track.choice.optional:
                fates[matched[track.name] == NO_MATCH] = Fate.INCOMPLETE_FRAME
        if not (fates == Fate.EXPORTED).any():
            raise CarlaSyncError(self._why_no_frames(matched))
        arrival_ns = self.reference.choice.topic.arrival_ns
        elapsed_ns = arrival_ns[references] - arrival_ns[self.reference.stamped[0]]
        end_ns = np.inf if matching.end_ns is None else matching.end_ns
        fates[(elapsed_ns < matching.start_ns) | (elapsed_ns >= end_ns)] = Fate.OUTSIDE_WINDOW
        complete = np.flatnonzero(fates == Fate.EXPORTED)
        if not len(complete):
            raise CarlaSyncError(
                f"No complete frame lies in the time window; {self.reference.name} lasts "
                f"{elapsed_ns.max() / 1e9:.3f} s, so change --start or --end."
            )
        kept = complete[:: matching.every]
        fates[np.setdiff1d(complete, kept)] = Fate.SKIPPED_BY_EVERY
        for fate in (Fate.INCOMPLETE_FRAME, Fate.OUTSIDE_WINDOW, Fate.SKIPPED_BY_EVERY):
            for track in self.tracks:
                track.mark(matched[track.name][fates == fate], fate)
        return kept

    def _why_no_frames(self, matched: Mapping[str, Times]) -> str:
        reference = self.reference
        required = [track for track in self.others if not track.choice.optional]
        if not required:
            return f"No frames: {reference.name} has no message with a time."
        track = min(required, key=lambda t: int((matched[t.name] != NO_MATCH).sum()))
        extents = "; ".join(f"{t.name} has {_extent(t)}" for t in (reference, *required))
        start = f"No frame is complete within {self.threshold_ns / 1e6:g} ms: {extents}."
        if (matched[track.name] != NO_MATCH).any() or not len(track.stamped):
            return f"{start} They never all match at once; choose fewer with --topic or --optional."
        own, other = (np.sort(t.keys_ns[t.stamped]) for t in (track, reference))
        after = np.searchsorted(own, other)
        nearest_ns = min(
            abs(own[np.clip(after - i, 0, len(own) - 1)] - other).min() for i in (0, 1)
        )
        offset_ns = clocks.offset_ns(*(t.timing(t.stamped) for t in (track, reference)))
        if nearest_ns > SAME_CLOCK_NS and not _is_apart(offset_ns):
            offset_ns = int(own[0] - other[0])  # receive times were copied from the stamps
        return (
            f"{start} The nearest message of {track.name} is {nearest_ns / 1e6:,.3f} ms away; "
            "raise --threshold-ms, or if its clock is off, try "
            f"{offset_option(track.name, offset_ns, track.choice.offset_ns or 0)}."
        )

    def accounts(self) -> dict[str, dict[str, Any]]:
        """By topic, where messages = exported + left out."""
        accounts = {}
        for track in self.tracks:
            counts = np.bincount(track.fates, minlength=len(Fate)).tolist()
            accounts[track.name] = {
                "messages": len(track.fates),
                "exported": counts.pop(Fate.EXPORTED),
                "left_out": {Fate(i).name.lower(): n for i, n in enumerate(counts) if n},
            }
        return accounts


def offset_option(topic: str, offset_ns: int, given_ns: int = 0) -> str:
    """The option that cancels an offset, measured after `given_ns` was already added."""
    total_ns = offset_ns - given_ns
    if clocks.is_tai_shift(total_ns):  # what is not the shift is transport delay
        total_ns = clocks.TAI_MINUS_UTC_NS * (1 if total_ns > 0 else -1)
    seconds = f"{-total_ns / 1e9 + 0:.3f}".rstrip("0").rstrip(".")
    return f"--offset {shlex.quote(f'{topic}={seconds}')}"


def _is_apart(offset_ns: int) -> bool:
    return abs(offset_ns) > SAME_CLOCK_NS


def _describe(track: Track, offset_ns: int, reference: Track) -> str:
    side = "ahead of" if offset_ns > 0 else "behind"
    tai = ", the 37 s between TAI and UTC" if clocks.is_tai_shift(offset_ns) else ""
    return f"{track.name} is {abs(offset_ns) / 1e9:,.3f} s {side} {reference.name}{tai}"


def _extent(track: Track) -> str:
    stamps_ns = track.stamps_ns[track.stamped]
    if not len(stamps_ns):
        return "no stamps"
    return f"stamps {stamps_ns.min() / 1e9:.3f} to {stamps_ns.max() / 1e9:.3f} s"
