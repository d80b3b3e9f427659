"""Maps each CARLA release's semantic tags to class ids that are the same on every release."""

from collections.abc import Mapping
from dataclasses import dataclass

from carla_sync.files.config import shown, suggestion
from carla_sync.rig import scalars
from carla_sync.rig.releases import Release, traits_of

UNLABELLED = 255
# An actor's object id is CARLA's, which never comes back within a run. Others count from here.
FIRST_PARKED_ID = 1 << 23
FIRST_SCENERY_ID = 1 << 24

# Tag names by number, from 0.9.14 on. Only Unreal 5 has Rock.
TAGS = (
    "Unlabeled", "Roads", "Sidewalks", "Buildings", "Walls", "Fences", "Poles", "TrafficLight",
    "TrafficSigns", "Vegetation", "Terrain", "Sky", "Pedestrians", "Rider", "Car", "Truck", "Bus",
    "Train", "Motorcycle", "Bicycle", "Static", "Dynamic", "Other", "Water", "RoadLines", "Ground",
    "Bridge", "RailTrack", "GuardRail", "Rock",
)  # fmt: skip
# Up to 0.9.13, under today's names. One tag covered every vehicle.
_OLD_TAGS = (
    "Unlabeled", "Buildings", "Fences", "Other", "Pedestrians", "Poles", "RoadLines", "Roads",
    "Sidewalks", "Vegetation", "Car", "Walls", "TrafficSigns", "Sky", "Ground", "Bridge",
    "RailTrack", "GuardRail", "TrafficLight", "Static", "Dynamic", "Water", "Terrain",
)  # fmt: skip
_CITYSCAPES = (
    "road", "sidewalk", "building", "wall", "fence", "pole", "traffic light", "traffic sign",
    "vegetation", "terrain", "sky", "person", "rider", "car", "truck", "bus", "train",
    "motorcycle", "bicycle",
)  # fmt: skip
_CITYSCAPES_IDS = {tag: index for index, tag in enumerate(TAGS[1:20])} | {"RoadLines": 0}
_COLOURS = {
    "Unlabeled": (0, 0, 0), "Roads": (128, 64, 128), "Sidewalks": (244, 35, 232),
    "Buildings": (70, 70, 70), "Walls": (102, 102, 156), "Fences": (190, 153, 153),
    "Poles": (153, 153, 153), "TrafficLight": (250, 170, 30), "TrafficSigns": (220, 220, 0),
    "Vegetation": (107, 142, 35), "Terrain": (152, 251, 152), "Sky": (70, 130, 180),
    "Pedestrians": (220, 20, 60), "Rider": (255, 0, 0), "Car": (0, 0, 142), "Truck": (0, 0, 70),
    "Bus": (0, 60, 100), "Train": (0, 80, 100), "Motorcycle": (0, 0, 230),
    "Bicycle": (119, 11, 32), "Static": (110, 190, 160), "Dynamic": (170, 120, 50),
    "Other": (55, 90, 80), "Water": (45, 60, 150), "RoadLines": (157, 234, 50),
    "Ground": (81, 0, 81), "Bridge": (150, 100, 100), "RailTrack": (230, 150, 140),
    "GuardRail": (180, 165, 180), "Rock": (180, 130, 70),
}  # fmt: skip
_OLD_COLOURS = {"Fences": (100, 40, 40), "Terrain": (145, 170, 100)}

# The RGB colour of each Cityscapes class, by its name.
CITYSCAPES_COLOURS = {
    name: _COLOURS[tag] for name, tag in zip(_CITYSCAPES, TAGS[1:20], strict=True)
}
# The tags that get boxes, and the class that each box carries.
BOX_CLASSES = {tag: _CITYSCAPES[_CITYSCAPES_IDS[tag]] for tag in TAGS[12:20]}


def tag_names(release: Release) -> tuple[str, ...]:
    traits = traits_of(release)
    if traits.has_old_tags:
        return _OLD_TAGS
    return TAGS if traits.has_rock_tag else TAGS[:-1]


def tag_colours(release: Release) -> list[tuple[int, int, int]]:
    """Returns the RGB colour of each tag in CARLA's Cityscapes palette, as ros-bridge draws it."""
    colours = _COLOURS | _OLD_COLOURS if traits_of(release).has_old_tags else _COLOURS
    return [colours[name] for name in tag_names(release)]


@dataclass(frozen=True)
class LabelTable:
    # The class id of each of the 256 possible tags.
    class_by_tag: tuple[int, ...]
    names: Mapping[int, str]


def label_table(choice: str | Mapping[str, int], release: Release) -> LabelTable:
    """Returns the class ids and names that a rig's `labels` key gives the tags of a release."""
    tags = tag_names(release)
    if choice == "raw":
        return LabelTable(tuple(range(256)), dict(enumerate(tags)))
    if isinstance(choice, str):
        ids: Mapping[str, int] = _CITYSCAPES_IDS
        names = dict(enumerate(_CITYSCAPES))
    else:
        ids = choice
        names = {
            class_id: "+".join(tag for tag in ids if ids[tag] == class_id)
            for class_id in sorted(set(ids.values()))
        }
    known = tuple(ids.get(tag, UNLABELLED) for tag in tags)
    return LabelTable(known + (UNLABELLED,) * (256 - len(tags)), names | {UNLABELLED: "unlabelled"})


def parse_labels(given: object) -> str | dict[str, int]:
    if given in ("cityscapes", "raw"):
        return str(given)
    if not isinstance(given, dict) or not given:
        raise ValueError("use cityscapes, raw, or a map from tag to class id like {Car: 1}")
    ids = {}
    for tag, text in given.items():
        if tag not in TAGS:
            raise ValueError(
                f"{shown(tag)} is not the name of a CARLA tag (numbers change between "
                f"releases); {suggestion(tag, TAGS)}"
            )
        ids[tag] = scalars.integer(text)
        if not 0 <= ids[tag] <= 255:
            raise ValueError(f"the class id of {tag} must be from 0 to 255")
    return ids
