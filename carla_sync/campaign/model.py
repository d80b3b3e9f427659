"""The campaign file's keys, and what they may hold."""

import math
import re
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, ValidationError

from carla_sync.files.config import Place, Problem
from carla_sync.rig import values
from carla_sync.rig.loading import problem_from
from carla_sync.rig.model import Integer, Scenario, Section

MAX_RUNS = 20_000
MAX_AT_ONCE = 256
_ADDRESS = re.compile(r"(\w[\w.-]{0,199})(?::(\d{1,5}))?", re.ASCII)


class Server(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


def _server(given: object) -> Server:
    found = _ADDRESS.fullmatch(given.strip()) if isinstance(given, str) else None
    if not found or not 0 < (port := int(found[2] or 2000)) < 65536:
        raise ValueError(f"{values.shown(given)} is not a server; write one like gpu1:2000")
    return Server(found[1].lower(), port)


class CampaignFile(Section):
    rig: str = "default"
    simulator: Literal["carla", "builtin"] = "carla"
    servers: Annotated[
        list[Annotated[Server, BeforeValidator(_server)]], Field(max_length=MAX_AT_ONCE)
    ] = []
    workers: Annotated[Integer, Field(ge=1, le=MAX_AT_ONCE)] = 1
    scenario: dict[str, Any] = {}
    matrix: dict[str, Any] = {}


def parse_campaign(content: object) -> CampaignFile:
    """With every value of `scenario` and `matrix` in its own type. Raises `Problem`."""
    if not isinstance(content, dict):
        raise Problem((), "a campaign needs keys such as rig, servers and matrix")
    for key in content:
        if key in Scenario.model_fields:
            raise Problem((key,), "unknown key; move it under scenario or matrix")
        if key == "sensors":
            raise Problem((key,), "this belongs in a rig file; name that file under rig")
        if key not in CampaignFile.model_fields:
            hint = values.suggestion(key, CampaignFile.model_fields)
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
            raise Problem(("servers",), "the built-in simulator needs none; give workers instead")
        return
    if "workers" in file.model_fields_set:
        raise Problem(("workers",), "CARLA has one run at a time on each server; remove it")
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
            raise Problem(
                place, f"expected values in a list like [a, b], got {values.shown(given)}"
            )
        if key == "id":
            raise Problem(place, "each run's id is made from its other values; remove it")
        if file.scenario.get(key) is not None:
            raise Problem(place, "it is also set under scenario; keep one")
    if (runs := math.prod(map(len, file.matrix.values()))) > MAX_RUNS:
        count = f"{runs:,}" if runs < 10**12 else "too many"
        raise Problem(
            ("matrix",), f"it makes {count} runs, and the limit is {MAX_RUNS:,}; split the campaign"
        )


def _axis(file: CampaignFile, key: str) -> list[Any]:
    parsed: dict[str, Any] = {}
    for index, given in enumerate(file.matrix[key]):
        place = ("matrix", key, index)
        value = _setting(key, given, place)
        identity = repr(sorted(value.items()) if isinstance(value, dict) else value)
        if identity in parsed:
            raise Problem(place, f"{values.shown(given)} is listed twice; keep one")
        parsed[identity] = value
    return list(parsed.values())


def _setting(key: str, given: object, place: Place) -> Any:
    if key not in Scenario.model_fields:
        raise Problem(place[:2], f"unknown key; {values.suggestion(key, Scenario.model_fields)}")
    if given is None or given == "":
        raise Problem(place, "this value is empty; fill it in or remove it")
    try:
        return getattr(Scenario.model_validate({key: given}), key)
    except ValidationError as error:
        raise Problem(place, str(problem_from(error.errors()[0]))) from None
