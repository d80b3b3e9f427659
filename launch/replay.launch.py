"""Plays a recording, either in step with the nodes that publish the `wait_for` topics, or into
rviz2, which stays open afterwards."""

from pathlib import Path

from carla_sync.nodes import launching

ARGUMENTS = {
    "bag": ("", "The folder of a recording. It is required."),
    "rate": ("1.0", "Playback speed as a multiple of real time, or max for no limit."),
    "loop": ("false", "Whether to start again at the end."),
    "delay_s": (
        "",
        "Seconds to wait for subscribers before playing, unless wait_for is set. By default 1, or "
        "4 with rviz2.",
    ),
    **launching.LOCKSTEP_ARGUMENTS,
    "rviz": ("", "Whether to open rviz2. By default it opens unless wait_for is set."),
}
RVIZ_START_S = 4.0


def build(values):
    if not values["bag"]:
        raise launching.RunFailed("There is nothing to play; set bag:= to a recording's folder.")
    bag = Path(values.pop("bag")).expanduser().absolute()
    if not (bag / "metadata.yaml").is_file():
        raise launching.RunFailed(
            f"{bag} has no metadata.yaml; give a recording's folder, after `carla-sync recover` "
            "if it was killed"
        )
    rviz = values.pop("rviz")
    opens_rviz = launching.flag("rviz", rviz) if rviz else not values["wait_for"]
    chosen = launching.changed(values, ARGUMENTS)
    if opens_rviz:
        chosen.setdefault("delay_s", RVIZ_START_S)
    player = launching.node("player", sends_images=True, bag=str(bag), **chosen)
    if not opens_rviz:
        return launching.until_all_end([player])
    viewer, window = launching.viewer_and_rviz()
    return launching.until_all_end([window], helpers=[player, viewer])


def generate_launch_description():
    return launching.describe(ARGUMENTS, build, nodes=("player",))
