"""Plays a recording into rviz2, which stays open until it is closed."""

from pathlib import Path

from launch.actions import ExecuteProcess

from carla_sync.nodes import launching

ARGUMENTS = {
    "bag": (None, "The folder of a recording."),
    "rate": ("1.0", "Playback speed."),
    "loop": ("false", "Whether to start again at the end."),
}
RVIZ_START_S = "4"


def build(values):
    bag = Path(values["bag"]).expanduser().absolute()
    if not (bag / "metadata.yaml").is_file():
        raise launching.RunFailed(
            f"{bag} has no metadata.yaml; give a recording's folder, after `carla-sync recover` "
            "if it was killed"
        )
    options = ["--clock", "100", "--rate", values["rate"], "--delay", RVIZ_START_S]
    # The player's default queue would read a thousand images ahead.
    options += ["--read-ahead-queue-size", "100", "--disable-keyboard-controls"]
    player = ExecuteProcess(
        cmd=["ros2", "bag", "play", str(bag), *options, *(["--loop"] if values["loop"] else [])],
        additional_env=launching.dds_profiles(sends_images=True),
        output="screen",
    )
    viewer, rviz = launching.viewer_and_rviz()
    return launching.until_all_end([rviz], helpers=[player, viewer])


def generate_launch_description():
    return launching.describe(ARGUMENTS, build)
