"""Synchronises and records other nodes' topics, such as a real vehicle's or those of CARLA's native
ROS 2 interface."""

from carla_sync.nodes import launching

ARGUMENTS = {
    "topics": (
        "",
        "Comma-separated topics to synchronise. By default every image, cloud, IMU, GNSS and "
        "odometry.",
    ),
    "reference": (
        "",
        "The sensor that all others are synchronised to. By default the only LiDAR, or camera.",
    ),
    "optional": ("", "Comma-separated topics that a synchronised frame may lack."),
    "extra": ("", "A regular expression of topics to record without synchronising them."),
    "offsets": (
        "",
        "Comma-separated TOPIC=SECONDS pairs, to add to timestamps when synchronising. The bag "
        "keeps the original timestamps.",
    ),
    "threshold_ms": (
        "",
        "Largest timestamp difference within a synchronised frame, in ms. By default 50.",
    ),
    "use_sim_time": (
        "",
        "Whether the bag's receive times come from /clock. By default true if the timestamps use "
        "that clock.",
    ),
    "output": ("", "A new folder for the recording. By default a dated one under recordings/."),
    "duration": ("", "Seconds to record. By default it records until Ctrl-C."),
    "compression": (
        "",
        "Bag compression: none (the default), or zstd, which may not keep up with many cameras.",
    ),
    "storage": launching.STORAGE_ARGUMENT,
    "split_size_mb": ("", "Size in MB at which a new bag file starts."),
    "split_duration_s": ("", "Seconds after which a new bag file starts."),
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
