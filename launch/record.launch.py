"""Aligns and records topics that others publish: a real vehicle's, or CARLA's native ROS 2."""

from carla_sync.nodes import launching

ARGUMENTS = {
    "topics": ("", "Comma-separated. By default every image, cloud, IMU, GNSS and odometry topic."),
    "reference": ("", "The sensor that sets the frames. By default the only LiDAR, or camera."),
    "threshold_ms": ("50", "The largest gap that still matches."),
    "output": ("", "A new folder. By default a dated one under recordings/."),
    "duration": ("", "Seconds. By default until Ctrl-C."),
    "compression": ("zstd", "zstd or none."),
    "split_size_mb": ("", "Start a new file at this size."),
    "split_duration_s": ("", "Start a new file after this long."),
    "record": ("true", "Whether to write a recording."),
}


def build(values):
    recorder = {name: values.pop(name) for name in ("output", "duration")}
    record = values.pop("record")
    nodes = [launching.node("sync", sends_images=True, live=True, **values)]
    if record:
        nodes.append(launching.node("recorder", live=True, **recorder))
    return launching.until_all_end(nodes, first_ends_all=True)


def generate_launch_description():
    return launching.describe(ARGUMENTS, build)
