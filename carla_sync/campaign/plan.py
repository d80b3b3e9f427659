"""Reads a campaign file, and expands it into runs that have all been validated."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, ValidationError
from pydantic_core import to_jsonable_python

from carla_sync.errors import BadInputError, Note
from carla_sync.files.config import Document, Place, Problem, read_document, shown, suggestion
from carla_sync.files.text import file_names
from carla_sync.rig.loading import parse_rig, problem_from, read_rig, shipped_rigs
from carla_sync.rig.model import Integer, Rig, Scenario, Section

MAX_RUNS = 20_000
MAX_AT_ONCE = 256
_ADDRESS = re.compile(r"(\w[\w.-]{0,199})(?::(\d{1,5}))?", re.ASCII)
# The keys that can contradict the sensors or the simulator. Others are valid on their own.
_INTERACTING = ("rig", "duration", "tick_hz", "timing")
_MAX_NAME_LENGTH = 100
_MOST_VALUES_TRIED = 50


class Server(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


def _server(given: object) -> Server:
    found = _ADDRESS.fullmatch(given.strip()) if isinstance(given, str) else None
    if not found or not 0 < (port := int(found[2] or 2000)) < 65536:
        raise ValueError(f"{shown(given)} is not a server; write one like gpu1:2000")
    return Server(found[1].lower(), port)


class CampaignFile(Section):
    """Holds the keys of a campaign's YAML file."""

    rig: str = "default"
    simulator: Literal["carla", "builtin"] = "carla"
    servers: Annotated[
        list[Annotated[Server, BeforeValidator(_server)]], Field(max_length=MAX_AT_ONCE)
    ] = []
    workers: Annotated[Integer, Field(ge=1, le=MAX_AT_ONCE)] = 1
    scenario: dict[str, Any] = {}
    matrix: dict[str, Any] = {}


@dataclass(frozen=True)
class Run:
    """Names one run of a campaign, and holds its combination of values from the campaign file's
    `matrix`, such as a map and a seed."""

    # Also the name of its folder.
    name: str
    values: Mapping[str, Any]


class Plan:
    """Holds the validated runs of a campaign file, and builds the rig for each."""

    def __init__(self, path: Path) -> None:
        self.document = read_document(path)
        try:
            self.file = _parse(self.document.content)
            self._rigs = _rig_documents(self.file, path)
            for chosen in _combinations(self.file.matrix, _INTERACTING):
                self._check(chosen)
        except Problem as problem:
            raise BadInputError(self.document.describe(problem)) from None
        self.runs = list(_runs(self.file.matrix))
        firsts = {self._rig_name(run.values): run for run in reversed(self.runs)}
        rigs = {name: self.rig(firsts[name]) for name in self._rigs}
        self._shared = {name: rig.scenario for name, rig in rigs.items()}
        # Servers, workers and the timeout are left out, so that a campaign can resume with others.
        # Folders on disk hold this hash: a new rig key must stay out of it while at its default.
        unhashed: dict[str, Any] = {
            "scenario": {"timeout_s"},
            "sensors": {"__all__": {"always_set"}},
        }
        written = [rig.model_dump(mode="json", exclude=unhashed) for rig in rigs.values()]
        identity = [self.file.simulator, *written, [*self.file.matrix.items()]]
        self.fingerprint = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
        self.warnings: list[Note] = []
        if self.file.simulator == "builtin" and (ignored := self._ignored_keys()):
            alike = ", so runs will look alike" if ignored & self.file.matrix.keys() else ""
            sentence = f"The built-in simulator ignores {', '.join(sorted(ignored))}{alike}."
            self.warnings.append(Note("ignored-keys", sentence))

    def rig(self, run: Run) -> Rig:
        prefix = self.file.scenario.get("id")
        run_id = f"{prefix}_{run.name}" if prefix else run.name
        return self._parsed({**run.values, "id": run_id})

    def setting(self, run: Run, key: str) -> Any:
        """Returns the value of a scenario key for one run."""
        return run.values.get(key, getattr(self._shared[self._rig_name(run.values)], key))

    def _ignored_keys(self) -> set[str]:
        from carla_sync.simulation.builtin.simulator import ignored_keys

        # Each value is tried beside the first of every other key.
        rows = [
            {**self.runs[0].values, key: value}
            for key, values in self.file.matrix.items()
            for value in values[:_MOST_VALUES_TRIED]
        ]
        return {key for row in rows or [{}] for key in ignored_keys(self._parsed(row).scenario)}

    def _rig_name(self, values: Mapping[str, Any]) -> str:
        return str(values.get("rig", self.file.rig))

    def _parsed(self, values: Mapping[str, Any]) -> Rig:
        scenario = {key: value for key, value in values.items() if key != "rig"}
        return parse_rig(self._rigs[self._rig_name(values)], **self.file.scenario | scenario)

    def _check(self, chosen: dict[str, Any]) -> None:
        try:
            rig = self._parsed(chosen)
        except BadInputError as error:
            given = self.file.scenario | chosen
            cause = ", ".join(f"{key} {given[key]}" for key in _INTERACTING if key in given)
            where = f"{self.document.path}, with {cause}" if cause else self.document.path
            raise error.about(where) from None
        if self.file.simulator == "builtin" and rig.scenario.timing != "fixed":
            message = (
                f"the built-in simulator has no {rig.scenario.timing} timing; set timing to fixed, "
                "or use carla"
            )
            raise Problem(("simulator",), message)


def _parse(content: object) -> CampaignFile:
    """Validates a campaign file, and converts each `scenario` and `matrix` value to its proper
    type. Raises `Problem` if it is invalid."""
    if not isinstance(content, dict):
        raise Problem((), "a campaign needs keys such as rig, servers and matrix")
    for key in content:
        if key in Scenario.model_fields:
            raise Problem((key,), "unknown key; move it under scenario or matrix")
        if key == "sensors":
            raise Problem((key,), "this belongs in a rig file; name that file under rig")
        if key not in CampaignFile.model_fields:
            hint = suggestion(key, CampaignFile.model_fields)
            raise Problem((key,), f"unknown key; {hint}")
    try:
        file = CampaignFile.model_validate(content)
    except ValidationError as error:
        raise problem_from(error.errors()[0]) from None
    _check_places_to_run(file)
    _check_matrix_shape(file)
    scenario = {
        key: _setting(key, value, ("scenario", key))
        for key, value in file.scenario.items()
        if value is not None
    }
    matrix = {key: _axis(file, key) for key in file.matrix}
    return file.model_copy(update={"scenario": scenario, "matrix": matrix})


def _check_places_to_run(file: CampaignFile) -> None:
    if file.simulator == "builtin":
        if file.servers:
            raise Problem(
                ("servers",), "the built-in simulator needs no servers; give workers instead"
            )
        return
    if "workers" in file.model_fields_set:
        raise Problem(("workers",), "each CARLA server records one run at a time; remove workers")
    if not file.servers:
        raise Problem(
            ("servers",), "list at least one, like [gpu1:2000], or use simulator: builtin"
        )
    for index, server in enumerate(file.servers):
        if server in file.servers[:index]:
            raise Problem(("servers", index), f"{server} is listed twice; keep one")


def _check_matrix_shape(file: CampaignFile) -> None:
    for key, given in file.matrix.items():
        place = ("matrix", key)
        if not isinstance(given, list) or not given:
            raise Problem(place, f"expected values in a list like [a, b], got {shown(given)}")
        if key == "id":
            raise Problem(place, "each run's id is made from its other values; remove it")
        if key == "rig" and "rig" in file.model_fields_set:
            raise Problem(place, "it is also set at the top of the file; keep one")
        if file.scenario.get(key) is not None:
            raise Problem(place, "it is also set under scenario; keep one")
    if (runs := math.prod(map(len, file.matrix.values()))) > MAX_RUNS:
        count = f"{runs:,}" if runs < 10**12 else "too many"
        raise Problem(
            ("matrix",), f"it makes {count} runs, and the limit is {MAX_RUNS:,}; split the campaign"
        )


def _axis(file: CampaignFile, key: str) -> list[Any]:
    """Returns the validated values that the matrix lists for one key."""
    parsed: dict[str, Any] = {}
    for index, given in enumerate(file.matrix[key]):
        place = ("matrix", key, index)
        if key == "rig" and not (isinstance(given, str) and given):
            raise Problem(place, f"expected a rig's name or path, got {shown(given)}")
        value = given if key == "rig" else _setting(key, given, place)
        identity = repr(sorted(value.items()) if isinstance(value, dict) else value)
        if identity in parsed:
            raise Problem(place, f"{shown(given)} is listed twice; keep one")
        parsed[identity] = value
    return list(parsed.values())


def _setting(key: str, given: object, place: Place) -> Any:
    if key not in Scenario.model_fields:
        if key == "rig":
            raise Problem(place, "move it to the top of the file, or list several under matrix")
        known = [*Scenario.model_fields, "rig"]
        raise Problem(place[:2], f"unknown key; {suggestion(key, known)}")
    if given is None or given == "":
        raise Problem(place, "this value is empty; fill it in or remove it")
    try:
        return to_jsonable_python(getattr(Scenario.model_validate({key: given}), key))
    except ValidationError as error:
        raise Problem(place, str(problem_from(error.errors()[0]))) from None


def _rig_documents(file: CampaignFile, campaign: Path) -> dict[str, Document]:
    if "rig" not in file.matrix:
        return {file.rig: _rig_document(file.rig, campaign, ("rig",))}
    return {
        name: _rig_document(name, campaign, ("matrix", "rig", index))
        for index, name in enumerate(file.matrix["rig"])
    }


def _rig_document(name: str, campaign: Path, place: Place) -> Document:
    try:
        path = campaign.parent / Path(name).expanduser()
        if path.is_file():
            return read_rig(path)
    except (OSError, RuntimeError):  # too long for a path, or the home of an unknown user
        path = Path(name[:200])
    if name in shipped_rigs():
        return read_rig(name)
    raise Problem(
        place,
        f"there is no file {str(path)!r}; give a path from the campaign file's folder, or one of "
        f"{', '.join(shipped_rigs())}",
    )


def _combinations(
    matrix: Mapping[str, list[Any]], keys: tuple[str, ...]
) -> Iterator[dict[str, Any]]:
    axes = {key: given for key, given in matrix.items() if key in keys}
    return (dict(zip(axes, row, strict=True)) for row in itertools.product(*axes.values()))


def _runs(matrix: Mapping[str, list[Any]]) -> Iterator[Run]:
    """Yields a run for each combination of the matrix. Each name starts with a number, so names
    stay unique even when they are shortened."""
    labels = [
        [_label(key, *entry) for entry in enumerate(given, 1)] for key, given in matrix.items()
    ]
    rows = zip(itertools.product(*labels), _combinations(matrix, tuple(matrix)), strict=True)
    for number, (parts, chosen) in enumerate(rows, 1):
        yield Run("_".join((f"{number:05d}", *parts))[:_MAX_NAME_LENGTH], chosen)


def _label(key: str, position: int, value: object) -> str:
    value = Path(str(value)).stem if key == "rig" else value
    if isinstance(value, dict | list) or not re.search("[A-Za-z0-9]", str(value)):
        return f"{key}{position}"
    text = value if isinstance(value, str) else f"{key}{value}".removesuffix(".0")
    return file_names([text])[0]
