"""A simulated drive with five radars, and its scans as a real driver would publish them."""

import numpy as np

from support import drives
from support.foreign_bags import messages, write_bag
from support.recordings import Recorded, cloud, stamp
from support.rigs import make_rig, sensor
from support.shared_drives import record_once

# In CARLA's axes: x, y and yaw.
MOUNTS = {
    "front": (2.3, 0, 0),
    "front_left": (2.0, -0.8, -45),
    "right": (1.0, 0.9, 90),
    "back_left": (-2.0, -0.8, -135),
    "back": (-2.3, 0, 180),
}


def record_drive(folder, seed=0, fov=90, duration=12, mounts=MOUNTS):
    view = {"horizontal_fov": fov, "vertical_fov": 10, "points_per_second": 1000}
    radars = [
        sensor("radar", view, id=name, x=x, y=y, yaw=yaw) for name, (x, y, yaw) in mounts.items()
    ]
    scenario = {"duration": duration, "seed": seed, "tick_hz": 10, "traffic_density": 0.8}
    rig = make_rig(*radars, recording={"boxes": "none"}, **scenario)
    return Recorded(record_once(folder, rig))


def true_mount(name):
    x, y, yaw = MOUNTS[name]
    return drives.pose((x, -y, 0.8), (0, 0, -yaw))


def noisy_scans(recorded, name, seed=0, azimuth_deg=1.0, clutter=0.1):
    """Each is a stamp, N x 3 points and their range rates, which are positive if they recede."""
    rng = np.random.default_rng(seed)
    for message in recorded[name]:
        points = cloud(message)
        noise = rng.normal(size=(4, len(points)))
        azimuth = points["azimuth"] + np.radians(azimuth_deg) * noise[0]
        elevation = points["elevation"] + np.radians(2 * azimuth_deg) * noise[1]
        level = np.cos(elevation)
        rays = np.array([level * np.cos(azimuth), level * np.sin(azimuth), np.sin(elevation)])
        rates = points["velocity"] + 0.1 * noise[2]
        rates += (rng.random(len(rates)) < clutter) * rng.uniform(-10, 10, len(rates))
        yield stamp(message), (rays * (points["range"] + 0.15 * noise[3])).T, rates


def radar_bag(folder, recorded, scans, fields=None, mount=None, speed_scale=1.0, heading_deg=0):
    """`fields` gives a scan's other fields from its points and range rates. With a `speed_scale`
    of None, the bag has no poses."""
    records = [] if mount is None else [drives.mount("base_link", "radar", mount, 1)]
    for stamp_ns, xyz, rates in scans:
        columns = fields(xyz, rates) if fields else {"velocity": rates}
        columns = dict(zip("xyz", xyz.T, strict=True)) | columns
        points = np.rec.fromarrays(list(columns.values()), [(name, "f4") for name in columns])
        message = messages().cloud(stamp_ns, np.asarray(points))
        message.header.frame_id = "radar"
        records.append(("/radar/points", stamp_ns, message))
        if speed_scale:
            pose = recorded.map_from("ego_vehicle", stamp_ns)
            pose[:3, 3] *= speed_scale
            records.append(drives.odometry(stamp_ns, pose @ drives.pose(0, (0, 0, heading_deg))))
    return write_bag(folder, records)
