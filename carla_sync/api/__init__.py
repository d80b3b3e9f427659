"""Reads the time-aligned frames of a bag, an unpacked folder or a campaign as arrays.

with open_dataset("drive") as dataset:
    for frame in dataset:
        pixels, depth_m, indices = frame.project("rgb_front")
"""

from carla_sync.api.dataset import Dataset, LossWarning, open_dataset
from carla_sync.api.frame import Boxes2D, Frame, SensorBoxes
from carla_sync.dataset.cameras.projection import View
from carla_sync.dataset.futures import Future
from carla_sync.dataset.ground_truth import Boxes, TrafficLights
from carla_sync.dataset.lidars.merged_sweeps import MergedSweeps
from carla_sync.dataset.lidars.sweeps import Deskewing, Sweep
from carla_sync.dataset.matching_options import Matching
from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.geometry.camera_model import CameraModel as Lens
from carla_sync.geometry.camera_model import InView
from carla_sync.maps.vector_map import VectorMap

__all__ = [
    "BadInputError",
    "Boxes",
    "Boxes2D",
    "CarlaSyncError",
    "Dataset",
    "Deskewing",
    "Frame",
    "Future",
    "InView",
    "Lens",
    "LossWarning",
    "Matching",
    "MergedSweeps",
    "SensorBoxes",
    "Sweep",
    "TrafficLights",
    "VectorMap",
    "View",
    "open_dataset",
]
