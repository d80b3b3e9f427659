import os
import re
import subprocess
import sys
from glob import glob
from pathlib import Path

from setuptools import find_packages, setup

NAME = "carla_sync"
DASK = "distributed>=2024.8"
FOXGLOVE = "mcap-protobuf-support>=0.5"
VIDEO = "av>=16"
VELODYNE = "velodyne-decoder>=3"
FOREIGN_OPENCV = """
import cv2, numpy
from importlib.metadata import distributions
if not any(distributions(name="opencv-python-headless")):
    print(numpy.__version__)
"""


def array_libraries() -> list[str]:
    """cv_bridge is compiled against the distribution's OpenCV and NumPy. pip cannot see that
    OpenCV, and would install its own and a newer NumPy over them, so there we ask for neither."""
    # -I looks past pip's isolated build environment, at the one being installed into.
    probe = subprocess.run([sys.executable, "-I", "-c", FOREIGN_OPENCV], capture_output=True)
    if numpy_version := probe.stdout.decode().strip():
        return [f"numpy=={numpy_version}"]
    return ["numpy>=1.21", "opencv-python-headless>=4.5"]


# colcon runs on the system's Python whichever venv is active, and the programs that it builds
# name their interpreter. Ours need the venv's packages.
runs_in_venv = (Path(sys.executable).parents[1] / "pyvenv.cfg").exists()
if not runs_in_venv and (venv := os.environ.get("VIRTUAL_ENV")):
    sys.executable = str(Path(venv, "bin", "python"))

setup(
    name=NAME,
    version=re.findall(r'__version__ = "(.+)"', Path(NAME, "__init__.py").read_text())[0],
    description="Time-aligned, lossless sensor recordings from CARLA, with or without ROS 2",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=find_packages(include=[NAME, f"{NAME}.*"]),
    package_data={
        NAME: ["py.typed"],
        f"{NAME}.rig": ["shipped/*.yaml"],
    },
    data_files=[
        ("share/ament_index/resource_index/packages", [f"resource/{NAME}"]),
        (f"share/{NAME}", ["package.xml"]),
        (f"share/{NAME}/launch", glob("launch/*.launch.py")),
        (f"share/{NAME}/examples", glob("examples/*.*")),
        (f"share/{NAME}/config", glob("config/*.*")),
    ],
    install_requires=[
        *array_libraries(),
        "click>=8.0",
        "isal>=1.6",
        "lz4",
        "matplotlib>=3.5",
        "mcap>=1.2",
        "pillow",
        "pydantic>=2.5",
        "python-neo-lzf",
        "PyYAML>=5.4",
        "rich>=11",
        "rosbags>=0.11",
        "scipy>=1.8",
        "shapely>=2",
        "small_gicp>=1.0.1",
        "zstandard>=0.17",
    ],
    extras_require={
        "campaign": [DASK],
        "carla": ["carla>=0.9.15"],
        "foxglove": [FOXGLOVE],
        "velodyne": [VELODYNE],
        "video": [VIDEO],
        # Rerun needs a newer NumPy than ROS distributions have, so it is no part of `test`.
        "view": ["rerun-sdk>=0.47,<0.48"],
        "test": [
            DASK,
            FOXGLOVE,
            VELODYNE,
            VIDEO,
            "foxglove-schemas-protobuf",
            "hypothesis",
            "msgpack",
            "pycocotools",
            "pypcd4>=1.3",
            "pytest>=7",
            "pytest-xdist>=3.8",
        ],
        "lint": ["import-linter>=2.18", "mypy", "ruff", "types-PyYAML"],
    },
    entry_points={
        # The nodes carry a suffix because pip puts them on PATH, where `sync` and `bridge` exist.
        "console_scripts": [
            f"carla-sync = {NAME}.cli.main:main",
            *(
                f"{node}_node = {NAME}.nodes.entry_points:{node}"
                for node in ("bridge", "sync", "recorder", "monitor", "player", "viewer")
            ),
        ]
    },
)
