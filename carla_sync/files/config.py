"""Reads YAML and JSON config files with errors that give the line, and writes YAML."""

import difflib
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from carla_sync.errors import BadInputError
from carla_sync.files.other_inputs import refuse_other_input

MAX_FILE_BYTES = 1 << 20
MAX_DEPTH = 16
MAX_VALUES = 50_000

Place = tuple[str | int, ...]


class Problem(Exception):
    """Reports what is wrong at one key of a config file, and how to fix it."""

    def __init__(self, place: Place, message: str) -> None:
        super().__init__(message)
        self.place = place


@dataclass(frozen=True)
class Document:
    """Holds a parsed config file and the line number of each key. YAML scalars stay as text, so
    that `1e6`, `010` and `no` can each be read as the type that their key needs."""

    path: Path
    content: Any
    lines: dict[Place, int] = field(default_factory=dict)

    def describe(self, problem: Problem) -> str:
        """Returns an error message with the file, the line and the key of a problem."""
        place, node = "", self.content
        for part in problem.place:
            if isinstance(node, list) and isinstance(part, int):
                node = node[part]
                name = node.get("id") if isinstance(node, dict) else None
                place += f"[{name[:64] if isinstance(name, str) else part}]"
            else:
                node = node.get(part) if isinstance(node, dict) else None
                place += f".{str(part)[:64]}"
        prefixes = (problem.place[:n] for n in range(len(problem.place), 0, -1))
        line = next((f", line {self.lines[p]}" for p in prefixes if p in self.lines), "")
        where = f"{self.path}{line}: {place.lstrip('.')}".rstrip(": ")
        return f"{where}: {problem}{'' if str(problem).endswith('?') else '.'}"


def shown(value: object) -> str:
    """Formats a user's value for an error message, shortening it if it is long."""
    text = "nothing" if value is None else repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def suggestion(name: str, known: Iterable[str]) -> str:
    """Returns the end of an error message about an unknown name. It suggests the closest known
    name, or lists them all."""
    by_lower = {option.lower(): option for option in known}
    close = difflib.get_close_matches(name[:100].lower(), by_lower, n=1)
    if close:
        return f"did you mean {by_lower[close[0]]}?"
    return f"use one of {', '.join(by_lower.values())}"


def expand_home(typed: str | Path) -> Path:
    """Expands a leading ~, which a launch argument passes on as it is. Unlike pathlib, it leaves an
    unknown user's ~name unchanged."""
    return Path(os.path.expanduser(typed))  # noqa: PTH111


def read_document(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        refuse_other_input(path, "a file")
        raise BadInputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise BadInputError(f"{path} is over the limit of 1 MiB; is it the right file?")
    try:
        if path.suffix.lower() == ".json":
            content = json.loads(data, object_pairs_hook=_unique_keys)
            _Limits().count_all(content)
            return Document(path, content)
        reader = _YamlReader()
        root = yaml.compose(data, _CountingLoader)
        return Document(path, reader.read(root, ()) if root else None, reader.lines)
    except RecursionError:
        raise BadInputError(f"{path} is nested more than {MAX_DEPTH} levels deep.") from None
    except (yaml.reader.ReaderError, UnicodeDecodeError):
        raise BadInputError(f"{path} is not UTF-8 text; save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = ", ".join(filter(None, (error.context, error.problem)))
        fix = "; indent with spaces, not tabs" if "'\\t'" in cause else ""
        raise BadInputError(f"{path}, line {line}: not valid YAML: {cause}{fix}.") from None
    except json.JSONDecodeError as error:
        raise BadInputError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}.") from None
    except ValueError as error:
        raise BadInputError(f"{path}: {error}.") from None


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            owner = f" in {shown(mapping['id'])}" if "id" in mapping else ""
            raise ValueError(f"duplicate key {shown(key)}{owner}; keep one")
        mapping[key] = value
    return mapping


class _Limits:
    """Refuses a document that has too many values or is nested too deeply."""

    def __init__(self) -> None:
        self._values = 0

    def count(self, depth: int) -> None:
        self._values += 1
        if self._values > MAX_VALUES:
            raise ValueError(f"it expands to more than {MAX_VALUES:,} values")
        if depth > MAX_DEPTH:
            raise RecursionError

    def count_all(self, value: Any, depth: int = 0) -> None:
        self.count(depth)
        if isinstance(value, dict | list):
            for inner in value.values() if isinstance(value, dict) else value:
                self.count_all(inner, depth + 1)


class _CountingLoader(yaml.SafeLoader):
    """Loads YAML, and raises an error as soon as the document has too many values. Checking
    afterwards would be slow, since half a million values take ten seconds to parse."""

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._limits = _Limits()

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        if index is not None:  # a key is no value
            self._limits.count(0)
        return super().compose_node(parent, index)


class _YamlReader:
    def __init__(self) -> None:
        self.lines: dict[Place, int] = {}
        self._limits = _Limits()

    def read(self, node: yaml.Node, place: Place) -> Any:
        self._limits.count(len(place))  # as we go: aliases can make a small file expand without end
        self.lines.setdefault(place, node.start_mark.line + 1)
        if isinstance(node, yaml.MappingNode):
            return self._read_mapping(node, place)
        if isinstance(node, yaml.SequenceNode):
            return [self.read(item, (*place, i)) for i, item in enumerate(node.value)]
        return None if node.tag.endswith(":null") else node.value

    def _read_mapping(self, node: yaml.MappingNode, place: Place) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise ValueError(f"the key on line {line} is not a plain name")
            if key.value in own:
                first = self.lines[(*place, key.value)]
                raise ValueError(
                    f"duplicate key {shown(key.value)} on lines {first} and {line}; keep one"
                )
            self.lines[(*place, key.value)] = line
            content = self.read(value, (*place, key.value))
            if not key.tag.endswith(":merge"):
                own[key.value] = content
                continue
            for source in content if isinstance(content, list) else [content]:
                if not isinstance(source, dict):
                    raise ValueError(f"the << on line {line} must point to a mapping")
                merged = source | merged
        return merged | own


# PyYAML leaves 000008, 1e3 and y bare, which other readers take for numbers and booleans.
_MISTAKABLE = re.compile(r"[-+]?[\d._].*|[yYnN]")


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = "'" if _MISTAKABLE.fullmatch(text) else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def yaml_text(document: Mapping[str, Any]) -> str:
    """Returns a mapping as YAML, with its keys in the given order and each innermost list on one
    line."""
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=1000)
