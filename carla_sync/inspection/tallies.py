"""Running figures over many messages, in constant memory."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from carla_sync.geometry.transforms import Array
from carla_sync.inspection.findings import Finding, error, warning
from carla_sync.messages.cdr import Payload


class Extent:
    """The least, greatest and mean of the finite values, and their share."""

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

    def figures(self) -> dict[str, float | None]:
        has_mean = self._finite and np.isfinite(self._total)
        return {
            "min": self._low if self._finite else None,
            "mean": self._total / self._finite if has_mean else None,
            "max": self._high if self._finite else None,
            "finite_share": self._finite / self._count if self._count else None,
        }


class Tally:
    """What one sensor's messages hold."""

    def __init__(self, topic: str, labels: Mapping[str, str]) -> None:
        self.topic = topic
        self.examined = 0
        self.undecodable = 0
        self.problem = ""
        self._labels = labels
        self._extents: dict[str, Extent] = {}
        self._classes: Counter[int] = Counter()

    def add(self, payload: Payload, stamp_ns: int, *, in_depth: bool) -> None:
        """Raises DecodeError. Costly figures are taken only `in_depth`."""
        raise NotImplementedError

    def figures(self) -> dict[str, Any]:
        figures: dict[str, Any] = {
            "examined": self.examined,
            "values": {name: extent.figures() for name, extent in self._extents.items()},
        }
        if total := self._classes.total():
            figures["class_shares"] = {
                self._labels.get(str(number), str(number)): round(count / total, 6)
                for number, count in self._classes.most_common()
            }
        return figures

    def findings(self) -> Iterator[Finding]:
        if self.undecodable:
            message = (
                f"{self.undecodable:,} of {self.examined:,} messages examined do not decode, and "
                f"unpack leaves such messages out: {self.problem}."
            )
            report = error if self.undecodable == self.examined else warning
            yield report("undecodable", self.topic, message, count=self.undecodable)

    def _add_values(self, name: str, values: Array) -> None:
        self._extents.setdefault(name, Extent()).add(values)

    def _add_classes(self, numbers: Array) -> None:
        found, counts = np.unique(numbers, return_counts=True)
        self._classes.update(dict(zip(found.tolist(), counts.tolist(), strict=True)))
