"""Reads the ROS parameter file that a launch is given as `params_file`.

The launch reads it, and does not just hand it to the nodes, for two reasons. Some of its values
decide which nodes start. And ROS can let a section that names a node override a launch argument.
"""

import difflib
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from carla_sync.errors import BadInputError
from carla_sync.files.config import Place, Problem, read_document

# The spellings that ROS reads as booleans.
BOOLEANS = dict.fromkeys(("true", "1", "yes", "y", "on"), True)
BOOLEANS |= dict.fromkeys(("false", "0", "no", "n", "off"), False)

_PARAMETERS = "ros__parameters"
_LIST_ARGUMENTS = ("topics", "reference", "optional", "offsets", "wait_for")
_MISSPELT_SIMILARITY = 0.8


class FileValues(NamedTuple):
    """Holds what a ROS parameter file sets for a launch and its nodes."""

    # The launch arguments that the file sets, as they would be typed on the command line.
    arguments: dict[str, str]
    # The parameters that are not launch arguments, by node.
    others: dict[str, dict[str, Any]]
    # The sections that apply to none of the nodes, and whether any section does apply.
    unused: list[str]
    applies: bool


class _Section(NamedTuple):
    place: Place
    # A node's full name, in which * stands for one part and ** for any number of parts.
    pattern: str
    parameters: dict[str, Any]

    def matches(self, full_name: str) -> bool:
        expression = re.escape(self.pattern).replace(r"/\*\*", r"(/\w+)*").replace(r"/\*", r"/\w+")
        return bool(re.fullmatch(expression, full_name))

    @property
    def names_a_node(self) -> bool:
        return not self.pattern.endswith("*")


def read_parameter_file(
    path: Path, namespace: str, nodes: Collection[str], arguments: Collection[str]
) -> FileValues:
    """Reads the values that a ROS parameter file sets for these nodes and launch arguments. A
    launch argument may be in any of the nodes' sections, and a section that names a node overrides
    one with a wildcard."""
    document = read_document(path)
    try:
        return _select(list(_sections(document.content, ())), namespace, nodes, arguments)
    except Problem as problem:
        raise BadInputError(document.describe(problem)) from None


def _sections(content: Any, place: Place) -> Iterator[_Section]:
    """Yields each `ros__parameters` section of a file. A node's namespace may be written as nested
    keys."""
    if not isinstance(content, dict) or not content or (_PARAMETERS in content and not place):
        raise Problem(place, f"expected a node's name or /**, then {_PARAMETERS}, then the values")
    for key, inner in content.items():
        if key != _PARAMETERS:
            yield from _sections(inner, (*place, key))
        elif isinstance(inner, dict | None):
            pattern = "".join(f"/{str(part).strip('/')}" for part in place)
            yield _Section((*place, key), pattern, inner or {})
        else:
            raise Problem((*place, key), "expected NAME: VALUE pairs")


def _select(
    sections: list[_Section], namespace: str, nodes: Collection[str], arguments: Collection[str]
) -> FileValues:
    shared: dict[str, str] = {}
    named: dict[str, tuple[str, str]] = {}
    others: dict[str, dict[str, Any]] = {}
    used = set()
    for section in sorted(sections, key=lambda section: section.names_a_node):
        for node in nodes:
            if not section.matches(f"{namespace.rstrip('/')}/{node}"):
                continue
            used.add(section.pattern)
            for name, value in section.parameters.items():
                place = (*section.place, name)
                if name not in arguments:
                    if section.names_a_node:
                        _refuse_misspelling(place, name, arguments)
                    if value not in (None, [], {}):
                        others.setdefault(node, {})[name] = _typed(value)
                    continue
                text = _as_argument(place, name, value)
                if not section.names_a_node:
                    shared[name] = text
                    continue
                other_node, earlier = named.get(name, (node, text))
                if other_node != node and earlier != text:
                    raise Problem(place, f"{other_node} has {earlier}, and the nodes must agree")
                named[name] = node, text
    unused = [section.pattern for section in sections if section.pattern not in used]
    values = shared | {name: text for name, (_, text) in named.items()}
    return FileValues(values, others, unused, bool(used))


def _refuse_misspelling(place: Place, name: str, arguments: Collection[str]) -> None:
    """Raises `Problem` if a name closely resembles a launch argument. Any other name may be a
    parameter that only the node knows."""
    if close := difflib.get_close_matches(name, arguments, 1, _MISSPELT_SIMILARITY):
        raise Problem(place, f"unknown parameter; did you mean {close[0]}?")


def _as_argument(place: Place, name: str, value: Any) -> str:
    if isinstance(value, str | None):
        return value or ""
    if name == "weather" and isinstance(value, dict):
        return yaml.safe_dump(value, default_flow_style=True, width=1000).strip()
    if name not in _LIST_ARGUMENTS:
        raise Problem(place, "expected a single value")
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise Problem(place, "expected a list such as [a, b]")
    return ",".join(value)


def _typed(value: Any) -> Any:
    """Converts words such as `true` to booleans, and leaves other values alone. Our nodes take any
    parameter as text, but ROS's own, such as use_sim_time, must be booleans."""
    is_word = isinstance(value, str) and not value.isdigit()
    return BOOLEANS.get(value.lower(), value) if is_word else value
