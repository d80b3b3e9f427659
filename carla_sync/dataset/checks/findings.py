"""Defines the findings that checks report."""

from functools import partial
from typing import Any, Literal

from pydantic import ConfigDict, Field

from carla_sync.errors import Note, Option
from carla_sync.results import SparseResult

# An error means that data is lost, or that results would be wrong unless the user acts. A warning
# means that something is wrong but was corrected or does little harm. Info is only worth knowing.
Severity = Literal["error", "warning", "info"]


class Finding(SparseResult):
    """Holds a problem that a check found, its fix, and the figures that go with its code."""

    model_config = ConfigDict(extra="forbid")

    code: str
    severity: Severity
    topic: str | None
    message: str
    options: tuple[Option, ...] = Field(default=(), exclude=True)
    count: int | None = None
    offset_s: float | None = None
    cause: Literal["tai-utc", "boot-clock", "unsynchronised"] | None = None
    ppm: float | None = None
    change_ms: float | None = None
    residual_ms: float | None = None
    step_s: float | None = None
    degrees: int | None = None
    turn_deg: float | None = None
    camera_late_ms: float | None = None
    since_ns: int | None = None
    at_s: float | None = None

    @property
    def note(self) -> Note:
        return Note(self.code, self.message, self.options)


def _finding(
    severity: Severity, code: str, topic: str | None, message: str, *options: Option, **figures: Any
) -> Finding:
    return Finding(
        code=code, severity=severity, topic=topic, message=message, options=options, **figures
    )


error = partial(_finding, "error")
warning = partial(_finding, "warning")
info = partial(_finding, "info")
