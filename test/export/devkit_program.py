"""Usage: devkit_program.py DATASET OUTPUT. Runs in the devkit's environment, without our code."""

import json
import sys
from pathlib import Path

import numpy as np
from nuscenes import NuScenes
from nuscenes.can_bus.can_bus_api import NuScenesCanBus
from nuscenes.eval.common.config import config_factory
from nuscenes.eval.detection.evaluate import DetectionEval
from nuscenes.eval.detection.utils import category_to_detection_name
from nuscenes.utils import splits
from nuscenes.utils.data_classes import LidarPointCloud, RadarPointCloud
from nuscenes.utils.geometry_utils import points_in_box

root, out = map(Path, sys.argv[1:])
nusc = NuScenes("v1.0-trainval", str(root), verbose=False)
counts, results, radar_speeds = [], {}, []
for sample in nusc.sample:
    path, boxes, _ = nusc.get_sample_data(sample["data"]["LIDAR_TOP"])
    points = LidarPointCloud.from_file(path).points[:3]
    results[sample["token"]] = []
    for box in boxes:
        record = nusc.get("sample_annotation", box.token)
        counts.append((record["num_lidar_pts"], int(points_in_box(box, points).sum())))
        if not record["num_lidar_pts"] + record["num_radar_pts"]:
            continue  # the devkit drops it from the truth
        results[sample["token"]].append(
            {key: record[key] for key in ("sample_token", "translation", "size", "rotation")}
            | {
                "velocity": np.nan_to_num(nusc.box_velocity(box.token)[:2]).tolist(),
                "detection_name": category_to_detection_name(box.name),
                "detection_score": 1.0,
                "attribute_name": nusc.get("attribute", record["attribute_tokens"][0])["name"],
            }
        )
for record in nusc.sample_data:
    if record["sensor_modality"] == "radar":
        radar = RadarPointCloud.from_file(nusc.get_sample_data_path(record["token"])).points
        radar_speeds += np.hypot(radar[[6, 8]], radar[[7, 9]]).T.tolist()

in_val = (s for s in nusc.sample if nusc.get("scene", s["scene_token"])["name"] in splits.val)
results = {sample["token"]: results[sample["token"]] for sample in in_val}
(out / "results.json").write_text(json.dumps({"meta": {}, "results": results}))
config = config_factory("detection_cvpr_2019")
evaluation = DetectionEval(nusc, config, str(out / "results.json"), "val", str(out), verbose=False)
aps = evaluation.evaluate()[0].mean_dist_aps

shown = nusc.sample[min(7, len(nusc.sample) - 1)]
nusc.render_sample(shown["token"], nsweeps=3, out_path=str(out / "sample.png"), verbose=False)
nusc.render_pointcloud_in_image(shown["token"], out_path=str(out / "points.png"), verbose=False)
report = {
    "scenes": len(nusc.scene),
    "counts": counts,
    "aps": {box.detection_name: aps[box.detection_name] for box in evaluation.gt_boxes.all},
    "lists": {"train": splits.train, "val": splits.val},
    "poses": [len(NuScenesCanBus(str(root)).get_messages(s["name"], "pose")) for s in nusc.scene],
    "labelled_sweeps": len(nusc.lidarseg),
    "test_samples": len(NuScenes("v1.0-test", str(root), verbose=False).sample),
    "radar_speeds": radar_speeds,
}
(out / "report.json").write_text(json.dumps(report))
