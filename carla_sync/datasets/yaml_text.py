"""The YAML of calibration files."""

import re
from collections.abc import Mapping
from typing import Any

import yaml

# PyYAML leaves 000008, 1e3 and y bare, which other readers take for numbers and booleans.
_MISTAKABLE = re.compile(r"[-+]?[\d._].*|[yYnN]")


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = "'" if _MISTAKABLE.fullmatch(text) else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def yaml_text(document: Mapping[str, Any]) -> str:
    """In the given order, with each innermost list on one line."""
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=1000)
