"""For export/split.py, until it reads the manifest."""

from pathlib import Path
from typing import Any

from carla_sync.campaign.manifest import FILE_NAME, read_manifest

__all__ = ["FILE_NAME", "read_listing"]


def read_listing(folder: Path) -> dict[str, Any]:
    return read_manifest(folder).document()
