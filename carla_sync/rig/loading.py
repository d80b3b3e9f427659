"""Loads a rig from a file or by a shipped rig's name. Errors name the faulty key and the fix."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from carla_sync.errors import BadInputError
from carla_sync.files.config import (
    Document,
    Place,
    Problem,
    expand_home,
    read_document,
    shown,
    suggestion,
)
from carla_sync.files.other_inputs import refuse_other_input
from carla_sync.rig import other_formats
from carla_sync.rig.attributes import ATTRIBUTES, CAMERA_LOOK
from carla_sync.rig.model import (
    INTERFACES,
    BeamErrors,
    Clock,
    Distortion,
    PseudoSensor,
    RecordingSection,
    Rig,
    Scenario,
    Section,
    Sensor,
    SpawnPose,
    SyncSection,
)
from carla_sync.rig.resolve import resolve

_SHIPPED = Path(__file__).with_name("shipped")
_SECTIONS: dict[str | int, type[Section]] = {
    "scenario": Scenario,
    "sync": SyncSection,
    "recording": RecordingSection,
    "sensors": Sensor,
    "pseudo_sensors": PseudoSensor,
}
_SUBSECTIONS: dict[str | int, type[Section]] = {
    "spawn_point": SpawnPose,
    "distortion": Distortion,
    "clock": Clock,
    "beam_errors": BeamErrors,
}
_MAX_PROBLEMS = 10


def shipped_rigs() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.yaml"))


def load_rig(source: str | Path, **overrides: object) -> Rig:
    """Loads a rig file, a recording's metadata.json, a ros-bridge objects.json, CARLA's stack.json,
    a leaderboard sensor list or a shipped rig. Keyword arguments other than None override
    `interface`, and the keys of `scenario`, `sync` and `recording`."""
    return parse_rig(read_rig(source), **overrides)


def parse_overrides(text: str, others: Mapping[str, object]) -> dict[str, Any]:
    """Reads overrides that are written as YAML, and adds those of `others` that are not None."""
    try:
        written = yaml.safe_load(text) or {}
    except yaml.YAMLError:
        written = None
    if not isinstance(written, dict):
        raise BadInputError(
            f"Bad overrides {shown(text)}; give keys and values, as {{walkers: 0}}."
        )
    given = {key: value for key, value in others.items() if value is not None}
    return {str(key): value for key, value in written.items()} | given


def recorded_simulator(source: str | Path) -> str:
    """Returns the simulator to use when none is named: a recording's own, and otherwise CARLA."""
    content = read_rig(source).content
    return str(content.get("simulator", "carla")) if _is_sidecar(content) else "carla"


def read_rig(source: str | Path) -> Document:
    path = expand_home(source)
    if not path.is_file() and str(source) in shipped_rigs():
        path = _SHIPPED / f"{source}.yaml"
    elif not path.exists():
        raise BadInputError(
            f"There is no rig file {source}; give a path or one of {', '.join(shipped_rigs())}."
        )
    refuse_other_input(path, "a rig")
    return read_document(path)


def _is_sidecar(content: Any) -> bool:
    return isinstance(content, dict) and "format_version" in content and "rig" in content


def parse_rig(document: Document, interface: object = None, **overrides: object) -> Rig:
    by_section, is_recorded = _by_section(overrides), _is_sidecar(document.content)
    if interface not in (None, *INTERFACES):
        raise BadInputError(f"Bad interface {shown(interface)}; give {' or '.join(INTERFACES)}.")
    try:
        document = _as_rig_document(document, interface == "ros_bridge")
        rig = Rig.model_validate(document.content)
        chosen = {
            name: getattr(rig, name).model_copy(update=keys) for name, keys in by_section.items()
        }
        chosen["interface"] = interface or rig.interface
        if is_recorded:
            chosen["sensors"] = list(map(_with_always_set, rig.sensors))
        return resolve(rig.model_copy(update=chosen), document.path.stem)
    except ValidationError as error:
        problems = [problem_from(details) for details in error.errors()[:_MAX_PROBLEMS]]
    except Problem as problem:
        problems = [problem]
    raise BadInputError("\n".join(map(document.describe, problems)))


def _with_always_set(recorded: Sensor) -> Sensor:
    """Upgrades a camera that 0.1.0 recorded. It has every attribute, with no list of those that the
    user gave, so its defaults count as not given."""
    if recorded.always_set is None and CAMERA_LOOK & recorded.attributes.keys():
        return recorded.model_copy(update={"always_set": []})
    return recorded


def _by_section(overrides: Mapping[str, object]) -> dict[str, dict[str, Any]]:
    """Sorts overrides into the rig's sections, and checks and parses them like the file's keys."""
    sections: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in overrides.items():
        if value is None:
            continue
        name = next((n for n in ("sync", "recording") if key in _SECTIONS[n].model_fields), None)
        name = name or "scenario"
        try:
            sections[name][key] = getattr(_SECTIONS[name].model_validate({key: value}), key)
        except ValidationError as error:
            details = error.errors()[0]
            problem = problem_from({**details, "loc": (name, *details["loc"])})
            raise BadInputError(f"Bad {key}: {problem}.") from None
    if "duration" in sections.get("scenario", ()):
        sections["scenario"]["until_stopped"] = False
    return sections


def _as_rig_document(document: Document, is_ros_bridge: bool) -> Document:
    content = document.content
    if isinstance(content, list):
        return Document(document.path, other_formats.from_leaderboard(content))
    if not isinstance(content, dict):
        raise Problem((), "a rig needs a sensors list, each entry with an id and a type")
    if "objects" in content:
        rig = other_formats.from_ros_bridge(content["objects"], with_pseudo=is_ros_bridge)
        return Document(document.path, rig)
    if _is_sidecar(content):
        return Document(document.path, content["rig"])
    if "sensors" in content and str(content.get("type")).startswith("vehicle."):
        return Document(document.path, other_formats.from_carla_stack(content))
    return document


def problem_from(details: Mapping[str, Any]) -> Problem:
    """Converts a pydantic validation error to a `Problem`, which names the faulty key of the rig
    file and says how to fix it."""
    place: Place = details["loc"]
    kind, given = details["type"], shown(details["input"])
    if kind == "extra_forbidden":
        return Problem(place, f"unknown key; {_fix_for_key(place)}")
    if kind == "missing":
        return Problem(place, "this key is required; add it")
    if kind == "value_error":
        return Problem(place, str(details["ctx"]["error"]))
    if kind == "too_long":
        return Problem(place, f"the limit is {details['ctx']['max_length']} entries; remove some")
    if kind in ("model_type", "dict_type"):
        return Problem(place, f"expected keys with values, got {given}")
    return Problem(place, f"{given} does not fit: {details['msg'].replace('Input', 'it', 1)}")


def _fix_for_key(place: Place) -> str:
    key = str(place[-1])
    if len(place) > 2 and place[-2] in _SUBSECTIONS:
        return suggestion(key, _SUBSECTIONS[place[-2]].model_fields)
    section = _SECTIONS[place[0]] if len(place) > 1 else Rig
    if section is Sensor and any(key in table for table in ATTRIBUTES.values()):
        return "move it under this sensor's attributes"
    for name, other in _SECTIONS.items():
        if key in other.model_fields:
            return f"move it under {name}"
    return suggestion(key, section.model_fields)
