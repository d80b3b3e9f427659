"""Reads campaign.json, the manifest that lists a campaign's runs. What makes a run finished is not
its entry here but its subfolder, which appears by an atomic rename."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, SerializerFunctionWrapHandler, model_serializer

from carla_sync.errors import BadInputError
from carla_sync.results import Result

FILE_NAME = "campaign.json"
RUN_FILE = "run.json"
ATTEMPTS = "attempts"
FORMAT_VERSION = 1


class RunSummary(Result):
    """Holds the statistics of one finished run, which are stored in its run.json."""

    server: str
    frames: int
    incomplete_frames: int
    max_gap_ms: float
    # The number of objects of each class that had a ground-truth box.
    classes: dict[str, int]


class Failure(Result):
    """Describes one failed attempt at a run."""

    server: str
    reason: str
    # Relative to the campaign's folder.
    log: str | None


class RunEntry(Result):
    """Holds one run's entry in campaign.json: its values from the campaign's `matrix`, its status
    and its failed attempts."""

    # This is also the name of the run's subfolder, so any directory part is removed.
    name: Annotated[str, AfterValidator(lambda name: Path(name).name)]
    values: dict[str, Any]
    status: Literal["complete", "failed", "pending"] = "pending"
    failures: list[Failure]
    # These are written beside the keys above, but are read back only from run.json.
    figures: RunSummary | None = None

    @model_serializer(mode="wrap")
    def _flat(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        entry = serialise(self)
        figures = entry.pop("figures")
        return entry | (figures or {})


class Manifest(Result):
    """Holds the contents of campaign.json."""

    format_version: int = FORMAT_VERSION
    fingerprint: str
    simulator: str
    # The servers that are no longer used, each with the reason.
    set_aside: dict[str, str] = {}
    runs: list[RunEntry]


def is_campaign(path: Path) -> bool:
    return (path / FILE_NAME).is_file()


def read_manifest(folder: Path) -> Manifest:
    path = folder / FILE_NAME
    try:
        content = json.loads(path.read_bytes())
        if content["format_version"] != FORMAT_VERSION:
            raise BadInputError(f"{path} has a newer format; upgrade carla_sync to read it.")
        return Manifest.model_validate(content)
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        raise BadInputError(
            f"{path} cannot be read as a campaign's manifest; restore it, or use another folder."
        ) from None


def read_figures(folder: Path, name: str) -> RunSummary | None:
    """Returns a run's statistics from its run.json, or None if the run is not finished."""
    if not (folder / name).exists():
        return None
    try:
        return RunSummary.model_validate_json((folder / name / RUN_FILE).read_bytes())
    except (OSError, ValueError):
        raise BadInputError(
            f"{folder / name} has no {RUN_FILE} that can be read; move that folder away to have "
            "the run recorded again."
        ) from None
