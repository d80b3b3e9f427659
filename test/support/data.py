"""Public data files. They are kept beside the project, and tests skip without them."""

import os
from pathlib import Path

import pytest

DATA = Path(os.environ.get("CARLA_SYNC_DATA", Path(__file__).parents[3] / "shared" / "data"))


def public_data(relative):
    if not (DATA / relative).exists():
        pytest.skip(f"public data file {relative} is absent; set CARLA_SYNC_DATA")
    return DATA / relative
