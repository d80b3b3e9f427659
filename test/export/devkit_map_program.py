"""Usage: devkit_map_program.py DATASET. Prints what the devkit's maps hold around each scene's
first pose, counted from that pose. Runs in the devkit's environment, without our code."""

import json
import sys

import numpy as np
from nuscenes import NuScenes
from nuscenes.map_expansion.map_api import NuScenesMap, locations

nusc = NuScenes("v1.0-trainval", sys.argv[1], verbose=False)
maps = {name: NuScenesMap(sys.argv[1], name) for name in locations}


def around(scene):
    town = maps[nusc.get("log", scene["log_token"])["location"]]
    sweep = nusc.get("sample", scene["first_sample_token"])["data"]["LIDAR_TOP"]
    x, y, _ = nusc.get("ego_pose", nusc.get("sample_data", sweep)["ego_pose_token"])["translation"]

    def ends(lane):
        poses = np.array(town.discretize_lanes([lane], 0.5)[lane])
        return (poses[[0, -1], :2] - (x, y)).round(2).tolist()

    def near(layer):
        return [town.get(layer, n) for n in town.get_records_in_radius(x, y, 20, [layer])[layer]]

    lane, areas = town.get_closest_lane(x, y), ["ped_crossing", "walkway"]
    others = ["drivable_area", "stop_line", "road_divider", "lane_divider"]
    masks = town.get_map_mask((x, y, 40, 40), 0, areas + others, (800, 800))
    light = town.get("traffic_light", *near("stop_line")[0]["traffic_light_tokens"])
    return {
        "lane_ends": ends(lane),
        "onward_ends": [ends(other)[1] for other in town.get_outgoing_lane_ids(lane)],
        "stop_lines": [line["stop_line_type"] for line in near("stop_line")],
        "light": (town.extract_line(light["line_token"]).coords[0] - np.array([x, y])).tolist(),
        "is_intersection": sorted(segment["is_intersection"] for segment in near("road_segment")),
        "areas_m2": dict(zip(areas, masks[:2].sum(axis=(1, 2)) / 400, strict=True)),
        "drawn": masks[2:].any(axis=(1, 2)).tolist(),
    }


print(json.dumps([around(scene) for scene in nusc.scene]))
