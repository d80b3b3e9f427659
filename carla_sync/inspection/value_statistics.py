"""Measures the range of the values in a sensor's messages, in constant memory."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from carla_sync.dataset.catalogue import Catalogue, Role, Stream
from carla_sync.dataset.checks.findings import Finding, error, warning
from carla_sync.geometry.transforms import Array
from carla_sync.inspection.report import TopicReport, ValueRange
from carla_sync.messages import motion
from carla_sync.messages.cdr import DecodeError, Payload
from carla_sync.messages.images import decode_image


class _RunningRange:
    def __init__(self) -> None:
        self._count = self._finite = 0
        self._low, self._high, self._total = np.inf, -np.inf, 0.0

    def add(self, values: Array) -> None:
        self._count += values.size
        if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
            values = values[finite]
        if values.size:
            self._finite += values.size
            self._low = min(self._low, values.min().item())
            self._high = max(self._high, values.max().item())
            with np.errstate(over="ignore", invalid="ignore"):
                self._total += values.sum(dtype=np.float64).item()

    def result(self) -> ValueRange:
        return ValueRange(
            min=self._low if self._finite else None,
            mean=self._total / self._finite if self._finite and np.isfinite(self._total) else None,
            max=self._high if self._finite else None,
            finite_share=self._finite / self._count if self._count else None,
        )


class ValueStatistics:
    """Collects the statistics of one sensor's messages, for its part of the report."""

    def __init__(self, catalogue: Catalogue, stream: Stream, report: TopicReport) -> None:
        self.topic, self.role, self.report = stream.topic, stream.role, report
        self._bag, self._read = catalogue.bag, catalogue.read
        self._labels = catalogue.sidecar.labels if catalogue.sidecar else {}
        self._ranges: dict[str, _RunningRange] = defaultdict(_RunningRange)
        self._classes: Counter[int] = Counter()
        self._undecodable = 0
        self._first_problem: DecodeError | None = None

    def add(self, number: int, *, in_depth: bool) -> None:
        """Examines the message with this index. Slow statistics are taken only if `in_depth`."""
        self.report.examined += 1
        stamp_ns = int(self._bag.topics[self.topic].timing.stamps_ns[number])
        try:
            self._add(self._read(self.topic, number), stamp_ns, in_depth)
        except DecodeError as problem:
            self._undecodable += 1
            self._first_problem = self._first_problem or problem

    def finish(self) -> Iterator[Finding]:
        """Writes the statistics into the report, and yields any findings."""
        report = self.report
        report.role = self.role
        report.values = {name: values.result() for name, values in self._ranges.items()}
        if total := self._classes.total():
            report.class_shares = {
                self._labels.get(number, str(number)): round(count / total, 6)
                for number, count in self._classes.most_common()
            }
        if problem := self._first_problem:
            count = self._undecodable
            message = (
                f"{count:,} of {report.examined:,} messages examined do not decode, and unpack "
                f"leaves such messages out: {problem}."
            )
            found = error if count == report.examined else warning
            yield found("undecodable", self.topic, message, *problem.options, count=count)

    def _add(self, payload: Payload, stamp_ns: int, in_depth: bool) -> None:
        raise NotImplementedError

    def _add_classes(self, numbers: Array) -> None:
        found, counts = np.unique(numbers, return_counts=True)
        self._classes.update(dict(zip(found.tolist(), counts.tolist(), strict=True)))


class ImageStatistics(ValueStatistics):
    """Collects a camera's image size, encoding and range of pixel values, and for a segmentation
    camera the fraction of pixels in each class."""

    def __init__(
        self, catalogue: Catalogue, stream: Stream, report: TopicReport, encoding: str | None
    ) -> None:
        """Prepares to measure one camera. `encoding`, if given, replaces the one that the images
        declare."""
        super().__init__(catalogue, stream, report)
        self._encoding = encoding

    def _add(self, payload: Payload, stamp_ns: int, in_depth: bool) -> None:
        image = decode_image(payload, self._encoding)
        pixels = image.pixels()
        self.report.encoding = image.encoding
        self.report.height, self.report.width = pixels.shape[:2]
        self._ranges["pixels"].add(pixels)
        if self.role is Role.LABELS and pixels.ndim == 2 and pixels.dtype == np.uint8:
            self._add_classes(pixels[::2, ::2])


class SampleStatistics(ValueStatistics):
    """Collects the range of each field of an IMU, GNSS or odometry topic."""

    def __init__(self, catalogue: Catalogue, stream: Stream, report: TopicReport) -> None:
        super().__init__(catalogue, stream, report)
        self._rows: list[dict[str, float]] = []
        self._imu: list[Payload] = []

    def finish(self) -> Iterator[Finding]:
        for name in self._rows[0] if self._rows else ():
            self._ranges[name].add(np.array([row[name] for row in self._rows]))
        yield from super().finish()
        if motion.reports_in_g(self._imu):
            message = (
                "Its accelerations are in g, not m/s²; unpack converts them, and for other tools "
                f"multiply by {motion.GRAVITY_M_S2}."
            )
            yield warning("imu-unit", self.topic, message)

    def _add(self, payload: Payload, stamp_ns: int, in_depth: bool) -> None:
        self._rows.append(motion.decode_sample(payload))
        if self.role is Role.IMU and len(self._imu) < motion.MESSAGES_FOR_UNIT:
            self._imu.append(payload)
