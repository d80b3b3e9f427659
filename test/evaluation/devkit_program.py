"""Usage: devkit_program.py DATASET RESULTS OUTPUT. Runs in the devkit's environment."""

import json
import sys
from pathlib import Path

from nuscenes import NuScenes
from nuscenes.eval.common.config import config_factory
from nuscenes.eval.detection.evaluate import DetectionEval

root, results, out = sys.argv[1:]
nusc = NuScenes("v1.0-trainval", root, verbose=False)
config = config_factory("detection_cvpr_2019")
evaluation = DetectionEval(nusc, config, results, "train", out, verbose=False)
aps = evaluation.evaluate()[0].serialize()["label_aps"]
occurring = {box.detection_name: aps[box.detection_name] for box in evaluation.gt_boxes.all}
Path(out, "aps.json").write_text(json.dumps(occurring))
