"""From a campaign file to its runs, every one of which is known to be valid."""

import hashlib
import itertools
import json
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from carla_sync.campaign.model import CampaignFile, parse_campaign
from carla_sync.errors import BadInputError
from carla_sync.files.config import Document, Problem, read_document
from carla_sync.files.text import file_names
from carla_sync.rig.loading import parse_rig, read_rig, shipped_rigs
from carla_sync.rig.model import Rig

log = logging.getLogger(__name__)

# The scenario keys that can contradict the sensors or the simulator. Others are valid on their own.
_INTERACTING = ("duration", "tick_hz", "timing")
_MAX_NAME_LENGTH = 100


@dataclass(frozen=True)
class Run:
    # Also the name of its folder.
    name: str
    values: Mapping[str, Any]


class Plan:
    def __init__(self, path: Path) -> None:
        self.document = read_document(path)
        try:
            self.file = parse_campaign(self.document.content)
            self._rig = _rig_document(self.file, path)
            for chosen in _combinations(self.file.matrix, _INTERACTING):
                self._check(chosen)
        except Problem as problem:
            raise BadInputError(self.document.describe(problem)) from None
        self.runs = list(_runs(self.file.matrix))
        first = self.rig(self.runs[0])
        self._shared = first.scenario
        # Servers, workers and the timeout are left out, so that a campaign can resume with others.
        rig = first.model_dump(mode="json", exclude={"scenario": {"timeout_s"}})
        identity = [self.file.simulator, rig, [*self.file.matrix.items()]]
        self.fingerprint = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
        if self.file.simulator == "builtin" and {"map", "weather"} & self.file.matrix.keys():
            log.warning("The built-in simulator has no towns or weather, so runs will look alike.")

    def rig(self, run: Run) -> Rig:
        prefix = self.file.scenario.get("id")
        run_id = f"{prefix}_{run.name}" if prefix else run.name
        return parse_rig(self._rig, **self.file.scenario | dict(run.values) | {"id": run_id})

    def setting(self, run: Run, key: str) -> Any:
        return run.values.get(key, getattr(self._shared, key))

    def _check(self, chosen: dict[str, Any]) -> None:
        try:
            rig = parse_rig(self._rig, **self.file.scenario | chosen)
        except BadInputError as error:
            given = self.file.scenario | chosen
            cause = ", ".join(f"{key} {given[key]}" for key in _INTERACTING if key in given)
            where = f"{self.document.path}, with {cause}" if cause else self.document.path
            raise BadInputError(f"{where}: {error}") from None
        if self.file.simulator == "builtin" and rig.scenario.timing != "fixed":
            message = f"it has no {rig.scenario.timing} timing; set timing to fixed, or use carla"
            raise Problem(("simulator",), message)


def _rig_document(file: CampaignFile, campaign: Path) -> Document:
    try:
        path = campaign.parent / Path(file.rig).expanduser()
        if path.is_file():
            return read_rig(path)
    except (OSError, RuntimeError):  # too long for a path, or the home of an unknown user
        path = Path(file.rig[:200])
    if file.rig in shipped_rigs():
        return read_rig(file.rig)
    raise Problem(
        ("rig",),
        f"there is no file {str(path)!r}; give a path from the campaign file's folder, or one of "
        f"{', '.join(shipped_rigs())}",
    )


def _combinations(
    matrix: Mapping[str, list[Any]], keys: tuple[str, ...]
) -> Iterator[dict[str, Any]]:
    axes = {key: given for key, given in matrix.items() if key in keys}
    return (dict(zip(axes, row, strict=True)) for row in itertools.product(*axes.values()))


def _runs(matrix: Mapping[str, list[Any]]) -> Iterator[Run]:
    """The number keeps names apart, whatever is left of the values."""
    labels = [
        [_label(key, *entry) for entry in enumerate(given, 1)] for key, given in matrix.items()
    ]
    rows = zip(itertools.product(*labels), _combinations(matrix, tuple(matrix)), strict=True)
    for number, (parts, chosen) in enumerate(rows, 1):
        yield Run("_".join((f"{number:05d}", *parts))[:_MAX_NAME_LENGTH], chosen)


def _label(key: str, position: int, value: object) -> str:
    if isinstance(value, dict) or not re.search("[A-Za-z0-9]", str(value)):
        return f"{key}{position}"
    text = value if isinstance(value, str) else f"{key}{value}".removesuffix(".0")
    return file_names([text])[0]
