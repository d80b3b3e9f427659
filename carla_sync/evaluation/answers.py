"""Finds a detector's topic and its ground truth in a bag, and pairs both with sensor frames by
timestamp."""

from collections import Counter
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np

from carla_sync.bags.bag import Topic
from carla_sync.dataset.catalogue import Catalogue, find_stream
from carla_sync.dataset.matching_options import Matching, threshold_ns
from carla_sync.dataset.sources.ground_truth import ground_truth_for
from carla_sync.dataset.streams import is_bridge_objects, is_fixed
from carla_sync.errors import BadInputError, Option
from carla_sync.messages import cdr
from carla_sync.messages.kinds import Kind
from carla_sync.messages.ros_bridge import OBJECTS
from carla_sync.messages.topics import is_ground_truth, is_traffic_lights
from carla_sync.results import Account, Ledger
from carla_sync.sync.clocks import Times

# No sensors are matched to each other here, so the other options would have no effect.
_USED_OPTIONS = "reference", "threshold_ns", "start_ns", "end_ns", "every"
_USED_OPTIONS_3D = *_USED_OPTIONS, "base_frame", "trust"
# A sensor with less than this share of another's messages has a lower rate, not just a few losses.
_SLOWER = 0.9


@dataclass(frozen=True)
class DetectionTopics:
    """Names the topics to evaluate: the detections and their ground truth."""

    detections: str
    # The default is the recording's own ground truth of the same type.
    truth: str | None = None
    # Chooses the ground truth of 2D detections by its camera.
    camera: str | None = None


class AskedFrame(NamedTuple):
    """Links one sensor frame to its ground truth, and to the detector's message for that frame if
    there is one."""

    # This is the answer's stamp, or the frame's own if there is no answer.
    stamp_ns: int
    # The same instant on the clock of the ground truth.
    time_ns: int
    # These are the indices of the two messages within their topics.
    truth: int
    answer: int | None


class Answers:
    """Pairs a detector's messages (its answers) by timestamp with the sensor frames that they were
    made from."""

    def __init__(self, catalogue: Catalogue, topics: DetectionTopics, matching: Matching) -> None:
        self.catalogue, self.threshold_ns = catalogue, threshold_ns(catalogue, matching)
        self.detections = self._boxes_topic(topics.detections, "detections")
        if self.detections.type == OBJECTS:
            raise BadInputError(
                f"{self.detections.name} is an ObjectArray, which has no scores; publish the "
                "detections as a Detection3DArray.",
                Option("detections"),
            )
        self.is_3d = self.detections.type == cdr.BOXES_3D
        used = _USED_OPTIONS_3D if self.is_3d else _USED_OPTIONS
        given = (f.name for f in fields(matching) if getattr(matching, f.name))
        if unused := [Option(name) for name in given if name not in used]:
            raise BadInputError(
                "You gave a synchronisation option that has no effect on the scores of these "
                "detections; leave it out.",
                *unused,
            )
        self.truth = self._truth_topic(topics, matching.reference)
        if (np.diff(stamps_of(self.truth)) < 0).any():
            raise BadInputError(
                f"The stamps of {self.truth.name} go back in time, so a detection's stamp could "
                "belong to either of two frames; record one run in each bag."
            )
        self.reference = self._reference(matching.reference)
        self._ledger = Ledger(len(self.detections), ["no_frame"])
        self.frames_left_out = Counter[str]()
        self.frames = self._frames(matching)

    def leave_out(self, frame: AskedFrame, reason: str) -> None:
        self.frames_left_out[reason] += 1
        self._ledger.leave_out([] if frame.answer is None else [frame.answer], reason)

    def keep(self, frame: AskedFrame) -> None:
        self._ledger.keep([] if frame.answer is None else [frame.answer])

    def account(self) -> Account:
        """Returns how many of the detector's messages were scored, and why the rest were not."""
        return self._ledger.account()

    def _boxes_topic(self, name: str, option: str) -> Topic:
        found = {topic.name: topic for topic in self.catalogue.bag.of_kind(Kind.BOXES)}
        if topic := found.get(name) or found.get(f"/{name}"):
            return topic
        if any(not len(t) for n, t in self.catalogue.bag.topics.items() if n in (name, f"/{name}")):
            raise BadInputError(
                f"{name} was recorded, but has no messages; check that its node subscribes to "
                "this rig's topics, and record again."
            )
        raise BadInputError(
            f"The bag has no Detection3DArray or Detection2DArray on {name}; it has them on "
            f"{', '.join(found) or 'no topic'}. To record your node's topic, launch with "
            f"extra:={name}.",
            Option(option),
        )

    def _truth_topic(self, topics: DetectionTopics, reference: str | None) -> Topic:
        catalogue, detections = self.catalogue, self.detections
        found = [
            topic
            for topic in catalogue.bag.of_kind(Kind.BOXES)
            if topic.type == detections.type
            or (self.is_3d and is_bridge_objects(catalogue.streams[topic.name]))
        ]
        if topics.truth is not None:
            if (named := self._boxes_topic(topics.truth, "truth")) not in found:
                raise BadInputError(
                    f"{named.name} is a {named.type}, and {detections.name} a {detections.type}; "
                    "choose ground truth of the same type.",
                    Option("truth"),
                )
            found = [named]
        else:
            recorded = [t for t in found if is_ground_truth(t.name) or t.type == OBJECTS]
            if len(recorded) > 1:  # a node may publish among our topics
                recorded = [topic for topic in recorded if topic is not detections]
            if self.is_3d and len(recorded) > 1:
                recorded = self._for_the_sensor(recorded, reference)
            others = [t for t in found if t is not detections and not is_traffic_lights(t.name)]
            found = recorded or others
        if topics.camera is not None:
            if self.is_3d:
                raise BadInputError(
                    "3D detections belong to no camera; to score a camera's frames, make that "
                    "camera the reference topic.",
                    Option("reference", topics.camera),
                )
            camera = find_stream(catalogue.streams.values(), topics.camera, Kind.IMAGE)
            found = [topic for topic in found if camera.frame_id in topic.frame_ids]
        elif not self.is_3d and topics.truth is None and (named_cameras := self._cameras_named()):
            found = [topic for topic in found if named_cameras & set(topic.frame_ids)]
        if not found:
            raise BadInputError(
                f"The bag has no ground truth for {detections.name}; record with `boxes: all`, "
                "which gives 3D boxes and each RGB camera's 2D boxes.",
                Option("truth"),
            )
        if len(found) > 1:
            names = " or ".join(topic.name for topic in found)
            raise BadInputError(f"The ground truth could be {names}; name one.", Option("truth"))
        return found[0]

    def _for_the_sensor(self, truths: list[Topic], reference: str | None) -> list[Topic]:
        """Keeps the ground-truth topics that suit the detector's sensor: the vehicle's for a sensor
        on a vehicle, and the world's for a fixed one. If none suits, it keeps them all."""
        catalogue = self.catalogue
        sensors = catalogue.of_kind(Kind.CLOUD) + catalogue.of_kind(Kind.IMAGE)
        if reference is not None:
            sensors = [find_stream(sensors, reference)]
        sensors = [s for s in sensors if s.frame_id in self.detections.frame_ids] or sensors
        streams = [catalogue.streams[topic.name] for topic in truths]
        best = {
            truth.topic
            for s in sensors
            for truth in ground_truth_for(s.topic, streams, is_fixed=is_fixed(s, catalogue.sidecar))
        }
        return [topic for topic in truths if topic.name in best] or truths

    def _cameras_named(self) -> set[str]:
        """Returns the frame ids in the detector's messages that belong to a camera."""
        streams = self.catalogue.of_kind(Kind.IMAGE)
        streams += [s for s in self.catalogue.streams.values() if s.type == cdr.BOXES_2D]
        known = {s.frame_id for s in streams if s.frame_id and s.topic != self.detections.name}
        return known & set(self.detections.frame_ids)

    def _reference(self, wanted: str | None) -> Topic:
        """Returns the topic whose timestamps define the frames to score. In 2D that is the ground
        truth, which has one message per image. In 3D it is the sensor whose frame_id and stamps the
        detections carry."""
        catalogue, topics = self.catalogue, self.catalogue.bag.topics
        sensors = catalogue.of_kind(Kind.CLOUD) + catalogue.of_kind(Kind.IMAGE)
        if wanted is not None:
            return topics[find_stream(sensors, wanted).topic]
        if not self.is_3d:
            return self.truth
        recorded = catalogue.sidecar.sync.reference if catalogue.sidecar else None

        def evidence(topic: Topic) -> tuple[bool, int, bool, bool, bool]:
            is_sensor = topic is not self.truth
            has_frame = is_sensor and bool(set(topic.frame_ids) & set(self.detections.frame_ids))
            # A node that stamps its answers when it sends them may hit a faster sensor's stamps.
            return (
                has_frame and len(topic) >= len(self.detections),
                int(np.isin(stamps_of(self.detections), stamps_of(topic)).sum()),
                has_frame,
                topic.name == recorded,
                is_sensor,
            )

        inputs = {s.name: topics[s.topic] for s in sensors if not s.origin}
        possible = {name: topic for name, topic in inputs.items() if self._keeps_up(topic)}
        best = max([*inputs.values(), *([] if possible else [self.truth])], key=evidence)
        slower = [name for name, topic in possible.items() if len(topic) < _SLOWER * len(best)]
        has_frame, hits = evidence(best)[:2]
        if slower and hits and not has_frame:
            other = min(slower, key=lambda name: len(inputs[name]))
            # If the number of answers suits neither sensor, a LiDAR is the likelier input.
            is_lidar = any(s.topic == best.name for s in catalogue.of_kind(Kind.CLOUD))
            is_other = not is_lidar or len(self.detections) >= _SLOWER * len(inputs[other])
            raise BadInputError(
                f"{self.detections.name} could answer the frames of {inputs[other].name}, or only "
                f"some of the more frequent frames of {best.name}, and the scores would differ; "
                "name the sensor that your node takes its input from.",
                Option("reference", other if is_other else best.name),
            )
        return best

    def _keeps_up(self, sensor: Topic) -> bool:
        """Says whether a sensor sent as many messages as the detector did in the same time, and so
        could be its input, however late the detector's stamps are."""
        own_ns, sensor_ns = np.unique(stamps_of(self.detections)), stamps_of(sensor)
        is_meanwhile = (sensor_ns >= own_ns[0]) & (sensor_ns <= own_ns[-1])
        # The first answer's frame may come before that time.
        return int(is_meanwhile.sum()) + 1 >= len(own_ns)

    def _frames(self, matching: Matching) -> list[AskedFrame]:
        stamps_ns = np.unique(stamps_of(self.reference))
        answers = self._answer_to_each(stamps_ns)
        if not answers:
            own_ns = stamps_of(self.detections)
            raise BadInputError(
                f"No message of {self.detections.name} has the stamp of a frame. Its stamps run "
                f"from {own_ns.min() / 1e9:.3f} to {own_ns.max() / 1e9:.3f} s, and those of "
                f"{self.reference.name} from {stamps_ns[0] / 1e9:.3f} to {stamps_ns[-1] / 1e9:.3f} "
                "s; make your node copy the header of each input message to its detections."
            )
        sidecar = self.catalogue.sidecar if self.is_3d else None
        offset_ns = sidecar.sync.offsets_ns.get(self.reference.name, 0) if sidecar else 0
        in_window = matching.in_window(stamps_ns - stamps_ns[0])
        wanted, frames = set(np.flatnonzero(in_window)[:: matching.every].tolist()), []
        for index, stamp_ns in enumerate(stamps_ns.tolist()):
            if (answer := answers.get(index)) is not None:
                stamp_ns = int(stamps_of(self.detections)[answer])
            time_ns = stamp_ns + offset_ns
            truth, gap_ns = nearest(stamps_of(self.truth), time_ns)
            frame = AskedFrame(stamp_ns, time_ns, truth, answer)
            if index not in wanted:
                self.leave_out(frame, "skipped_by_every" if in_window[index] else "outside_window")
            elif gap_ns > self.threshold_ns:
                self.leave_out(frame, "no_ground_truth")
            else:
                frames.append(frame)
        return frames

    def _answer_to_each(self, frame_stamps_ns: Times) -> dict[int, int]:
        """Maps each frame's index to the nearest detector message, using each message once."""
        topic, numbers = self.detections, np.arange(len(self.detections))
        if not self.is_3d and topic.frame_numbers is not None:
            named, own = self._cameras_named(), set(self.truth.frame_ids)
            others = named - own if named & own or is_ground_truth(self.truth.name) else set()
            is_other = np.array([frame in others for frame in topic.frame_ids])[topic.frame_numbers]
            if is_other.all():
                raise BadInputError(
                    f"{topic.name} has the frame_id {', '.join(topic.frame_ids)}, but the ground "
                    f"truth on {self.truth.name} is for another camera; choose the camera that "
                    "the detector works on.",
                    Option("camera"),
                )
            self._ledger.leave_out(numbers[is_other], "other_camera")
            numbers = numbers[~is_other]
        stamps_ns, firsts = np.unique(stamps_of(topic)[numbers], return_index=True)
        self._ledger.leave_out(np.delete(numbers, firsts), "duplicate_stamp")
        # An answer comes after its frame, so of two that are equally near, the later one wins.
        stamps_ns, firsts = stamps_ns[::-1], firsts[::-1]
        claims = [(*nearest(stamps_ns, ns), index) for index, ns in enumerate(frame_stamps_ns)]
        frame_of: dict[int, int] = {}
        for at, gap_ns, index in sorted(claims):
            if gap_ns <= self.threshold_ns:
                frame_of.setdefault(int(numbers[firsts[at]]), index)
        return {index: number for number, index in frame_of.items()}


def stamps_of(topic: Topic) -> Times:
    return np.asarray(topic.timing.stamps_ns)


def nearest(stamps_ns: Times, time_ns: int) -> tuple[int, int]:
    """Returns the index of the stamp nearest to a time, and the gap in nanoseconds."""
    gaps_ns = abs(stamps_ns - time_ns)
    return int(gaps_ns.argmin()), int(gaps_ns.min())
