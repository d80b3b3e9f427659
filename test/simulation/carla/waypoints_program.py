"""Usage: waypoints_program.py TOWN.xodr. Prints where the official client puts lanes, in ROS
axes. It needs no server, and none of our code."""

import json
import sys
from pathlib import Path

import carla


def xyz(location):
    return [location.x, -location.y, location.z]


def lane_id(waypoint):
    return f"{waypoint.road_id}/{waypoint.section_id}/{waypoint.lane_id}"


def described(waypoint):
    pose = waypoint.transform
    right = pose.get_right_vector() * (waypoint.lane_width / 2)
    return {
        "lane": lane_id(waypoint),
        "is_in_junction": waypoint.is_junction,
        "centre": xyz(pose.location),
        "left": xyz(pose.location - right),
        "right": xyz(pose.location + right),
    }


town = carla.Map("town", Path(sys.argv[1]).read_text())
report = {
    "waypoints": [described(waypoint) for waypoint in town.generate_waypoints(3.0)],
    "links": [[lane_id(one), lane_id(other)] for one, other in town.get_topology()],
}
print(json.dumps(report))
