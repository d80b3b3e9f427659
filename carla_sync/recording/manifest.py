"""campaign.json, which lists a campaign's runs. A run is finished once its subfolder exists,
since that appears by one rename; the manifest only reports it."""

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
    """run.json."""

    server: str
    frames: int
    incomplete_frames: int
    max_gap_ms: float
    # By class, the objects that had a ground-truth box.
    classes: dict[str, int]


class Failure(Result):
    server: str
    reason: str
    # Relative to the campaign's folder.
    log: str | None


class RunEntry(Result):
    # Also the name of its subfolder, so it may not lead anywhere else.
    name: Annotated[str, AfterValidator(lambda name: Path(name).name)]
    values: dict[str, Any]
    status: Literal["complete", "failed", "pending"] = "pending"
    failures: list[Failure]
    # Written beside the keys above, and read back only from run.json.
    figures: RunSummary | None = None

    @model_serializer(mode="wrap")
    def _flat(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        entry = serialise(self)
        figures = entry.pop("figures")
        return entry | (figures or {})


class Manifest(Result):
    format_version: int = FORMAT_VERSION
    fingerprint: str
    simulator: str
    # By server, why it is no longer used.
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
    """None unless the run is finished."""
    if not (folder / name).exists():
        return None
    try:
        return RunSummary.model_validate_json((folder / name / RUN_FILE).read_bytes())
    except (OSError, ValueError):
        raise BadInputError(
            f"{folder / name} has no {RUN_FILE} that can be read; move that folder away to have "
            "the run recorded again."
        ) from None
