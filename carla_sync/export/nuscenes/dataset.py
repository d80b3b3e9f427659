"""Exports bags as nuScenes scenes, named so that the devkit's own train and val lists apply."""

import json
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from carla_sync.dataset.cameras.projection import ProjectionOptions
from carla_sync.dataset.formats.png import encode_png
from carla_sync.dataset.matching_options import Matching
from carla_sync.dataset.split import NO_VALIDATION, SIDES, Side, Split
from carla_sync.errors import BadInputError, Note, Option
from carla_sync.export.exporter import BagExport, ExportSummary
from carla_sync.export.nuscenes.annotations import add_vocabulary
from carla_sync.export.nuscenes.channels import STOCK_CAMERAS
from carla_sync.export.nuscenes.lidarseg import Lidarseg
from carla_sync.export.nuscenes.map_expansion import MapExpansion
from carla_sync.export.nuscenes.occupancy_index import GridIndex
from carla_sync.export.nuscenes.scenes import SceneWriter, Shared
from carla_sync.export.nuscenes.tables import NAMES, JsonTable, TableRow, Tables, token
from carla_sync.export.nuscenes.timing import SceneTimes
from carla_sync.files.output import write_new
from carla_sync.runtime import in_order

VERSION, TEST_VERSION = "v1.0-trainval", "v1.0-test"
_MAP_FILE, _MAP_PX = "maps/blank.png", 2000
_STOCK_IMAGE_PX = (1600, 900)
# The numbers of nuScenes' own scenes. The last two ranges for training are those for which the
# devkit refuses to read a CAN bus.
_NUMBERS = {
    "train": """1-2 4-11 19-34 41-76 120-135 138-139 149-152 154-155 157-160 177-185 187-188 190-196
        199-200 202-204 206-214 218-220 222 224-264 283-306 315-318 321 323-324 328 347-386 388-403
        405-408 410-459 461-465 467-469 471-472 474-480 499-502 504-515 517-518 525-539 541-546 566
        568 570-578 580 582-600 639-679 681 683-689 695-698 700-701 703-719 726-728 730-731 733-741
        744 746-747 749-752 757-765 767-769 786-787 789-792 803-806 808-813 815-817 819-822 847-856
        858 860-866 868-873 875-878 880 882-903 945 947 949 952-953 955-961 975-984 988-992
        994-1025 1044-1058 1074-1102 1104-1110 161-168 170-176""",
    "val": """3 12-18 35-36 38-39 92-110 221 268-278 329-332 344-346 519-524 552-565 625-627 629-630
        632-638 770-771 775 777-778 780-784 794-800 802 904-917 919-931 962-963 966-969 971-972
        1059-1073""",
}
_TEST_SCENE = "scene-0077"


def scene_names(side: Side) -> list[str]:
    """Returns the names of nuScenes' own training or validation scenes."""
    ranges = ([int(end) for end in text.split("-")] for text in _NUMBERS[side].split())
    return [f"scene-{number:04d}" for ends in ranges for number in range(ends[0], ends[-1] + 1)]


class NuscenesExporter:
    def __init__(
        self,
        folder: Path,
        projection: ProjectionOptions,
        matching: Matching,
        split: Split,
        *,
        occupancy: bool = False,
    ) -> None:
        if matching.every != 1:
            sentence = (
                "nuScenes has its own key frames, at 2 Hz, so frames cannot be skipped; leave "
                "this option out."
            )
            raise BadInputError(sentence, Option("every"))
        self._names = {side: scene_names(side) for side in SIDES}
        self._require_names(Counter(side for _, side in split.bags))
        if split.share and len(split.bags) == 1:
            sentence = (
                "There is no validation set, as nuScenes splits by scene and one bag is one scene. "
                "If you need one, export several drives together."
            )
            split.warnings.append(Note(NO_VALIDATION, sentence))
        self._folder, self._projection = folder, projection
        self._is_cut = matching.start_ns > 0, matching.end_ns is not None
        self._shared = Shared(
            folder,
            self._new_tables(VERSION),
            SceneTimes(),
            Lidarseg(folder, VERSION),
            MapExpansion(),
            GridIndex(folder) if occupancy else None,
        )
        self._scenes: dict[Side, list[str]] = {side: [] for side in SIDES}
        self._logs: list[str] = []
        self._modalities: dict[str, str] = {}
        self._last_first_sample: list[tuple[str, TableRow]] = []

    def add(self, bag: BagExport) -> int:
        name = self._names[bag.side][len(self._scenes[bag.side])]
        scene = SceneWriter(name, self._shared, bag, self._projection)
        for _ in in_order(scene.jobs(is_cut=self._is_cut)):
            pass
        if scene.samples:
            self._logs.append(scene.finish())
            self._scenes[bag.side].append(name)
            self._last_first_sample = scene.first_sample
        self._modalities |= scene.modalities
        _note_unusual_cameras(scene, bag)
        return len(scene.samples)

    def finish(self) -> ExportSummary:
        tables, (training, validation) = self._shared.tables, self._scenes.values()
        self._finish_tables(tables, self._logs)
        if labels := self._shared.lidarseg.finish():
            tables["lidarseg"] = labels
        if self._shared.grid_index:
            self._shared.grid_index.finish(training, validation)
        self._write_test_version()
        self._shared.maps.write(self._folder)
        write_new(self._folder / _MAP_FILE, encode_png(np.zeros((_MAP_PX, _MAP_PX), np.uint8)))
        # The devkit ignores a split of ours that has the name of one of its own, such as `val`.
        splits = {"all": training + validation, "custom_train": training, "custom_val": validation}
        write_new(self._folder / VERSION / "splits.json", json.dumps(splits, indent=2).encode())
        return ExportSummary(
            format="nuscenes",
            version=VERSION,
            records={name: table.count for name, table in tables.items()},
            splits={name: len(scenes) for name, scenes in splits.items()},
        )

    def _require_names(self, counts: Mapping[Side, int]) -> None:
        if any(counts[side] > len(names) for side, names in self._names.items()):
            training, validation = map(len, self._names.values())
            raise BadInputError(
                f"Training code accepts only nuScenes' own scene names. There are {training} for "
                f"training and {validation} for validation, and these bags need {counts['train']} "
                f"and {counts['val']}; export fewer bags at a time, change the validation share, "
                "or record fewer and longer runs.",
                Option("val_share"),
            )

    def _new_tables(self, version: str) -> Tables:
        return {name: JsonTable(self._folder / version / f"{name}.json") for name in NAMES}

    def _finish_tables(self, tables: Tables, logs: Collection[str]) -> None:
        add_vocabulary(tables)
        for name, modality in self._modalities.items():
            tables["sensor"].add({"token": token(name), "channel": name, "modality": modality})
        # The devkit wants a picture of the map for every log, which no trainer reads.
        about = {"category": "semantic_prior", "filename": _MAP_FILE}
        tables["map"].add({"token": token("map"), "log_tokens": list(logs), **about})
        for table in tables.values():
            table.finish()

    def _write_test_version(self) -> None:
        """Writes v1.0-test, without which training frameworks fail to prepare the data. It repeats
        the last scene's first sample, with no annotations."""
        tables, last = self._new_tables(TEST_VERSION), dict(self._last_first_sample)
        sample = last["sample"]["token"]
        changes: dict[str, TableRow] = {
            "scene": {"name": _TEST_SCENE, "nbr_samples": 1, "last_sample_token": sample},
            **{name: {"prev": "", "next": ""} for name in ("sample", "sample_data")},
        }
        for name, record in self._last_first_sample:
            tables[name].add(record | changes.get(name, {}))
        self._finish_tables(tables, [last["log"]["token"]])


def _note_unusual_cameras(scene: SceneWriter, bag: BagExport) -> None:
    sizes = {
        c.name: c.stream.intrinsics.size for c in scene.channels.values() if c.stream.intrinsics
    }
    if any(sizes.get(name) != _STOCK_IMAGE_PX for name in STOCK_CAMERAS):
        sentence = (
            "mmdetection3d and BEVFormer expect nuScenes' six cameras at 1600 x 900, as in the "
            "nuscenes rig; OpenPCDet and the devkit also accept this export's cameras."
        )
        bag.note("unusual-cameras", sentence)
