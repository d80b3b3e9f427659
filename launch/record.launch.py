"""Aligns and records topics that others publish: a real vehicle's, or CARLA's native ROS 2."""

from carla_sync.nodes import launching

ARGUMENTS = {
    "topics": ("", "Comma-separated. By default every image, cloud, IMU, GNSS and odometry topic."),
    "reference": ("", "The sensor that sets the frames. By default the only LiDAR, or camera."),
    "optional": ("", "Comma-separated topics that a frame may lack."),
    "extra": ("", "A regular expression of topics to store and not match."),
    "offsets": ("", "TOPIC=SECONDS, comma-separated, added to stamps for matching."),
    "threshold_ms": ("", "The largest gap that still matches. By default 50."),
    "use_sim_time": ("", "true to log on /clock, false on system time. By default as the stamps."),
    "output": ("", "A new folder. By default a dated one under recordings/."),
    "duration": ("", "Seconds. By default until Ctrl-C."),
    "compression": ("", "none (the default), or zstd, which may not keep up with many cameras."),
    "storage": launching.STORAGE_ARGUMENT,
    "split_size_mb": ("", "Start a new file at this size."),
    "split_duration_s": ("", "Start a new file after this long."),
    "record": ("true", "Whether to write a recording."),
}


def build(values):
    of_recorder = {name: values.pop(name) for name in ("output", "duration", "storage")}
    record = values.pop("record")
    if values["use_sim_time"]:
        values["use_sim_time"] = launching.flag("use_sim_time", values["use_sim_time"])
    sync = launching.node("sync", sends_images=True, **values)
    if not record:
        launching.warn_of_unused(of_recorder)
        return launching.until_all_end([sync])
    recorder = launching.node("recorder", **values, **of_recorder)
    return launching.until_all_end([recorder], helpers=[sync])


def generate_launch_description():
    return launching.describe(ARGUMENTS, build, nodes=("sync", "recorder"))
