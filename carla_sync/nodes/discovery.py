"""Works out what to record from the topics that other people's nodes publish."""

import time
from collections.abc import Mapping

from rclpy.qos import DurabilityPolicy, ReliabilityPolicy
from rosidl_runtime_py.utilities import get_message

from carla_sync.errors import BadInputError
from carla_sync.messages import cdr, topics
from carla_sync.messages.kinds import Kind, kind_of
from carla_sync.nodes.shell import Shell
from carla_sync.recording.plan import PlannedTopic, RunPlan, StoragePlan, SyncPlan
from carla_sync.recording.sidecar import RunSetup

_SETTLE_S = 2.0
_REMIND_S = 5.0
_OWN_PREFIXES = ("/sync/", "/viewer/", "/carla_sync/")


def discover_plan(shell: Shell) -> RunPlan | None:
    """Waits until the wanted topics are published and no more appear. None if stopped first."""
    asked, reference = shell.topics("topics"), shell.topic("reference")
    threshold_ns = round(shell.number("threshold_ms", 50) * 1e6)
    storage = StoragePlan(
        compression=shell.choice("compression", ("zstd", "none")),
        split_bytes=round(shell.number("split_size_mb") * 1e6) or None,
        split_ns=round(shell.number("split_duration_s") * 1e9) or None,
    )
    types = await_topics(shell, [*asked, *filter(None, [reference])])
    if types is None:
        return None
    streams = list(dict.fromkeys([*(asked or default_streams(types)), *filter(None, [reference])]))
    beside = [topics.camera_info_beside(name) for name in streams if types[name] in cdr.PICTURES]
    recorded = {name: types[name] for name in (*streams, *beside) if name in types}
    recorded |= {topics.TF: cdr.TF, topics.TF_STATIC: cdr.TF}
    streams = [name for name in streams if _has_header(name, types[name]) and name not in beside]
    reference = _choose_reference(reference, streams, types)
    shell.node.get_logger().info(f"Matching {', '.join(streams)} to {reference}.")
    return RunPlan(
        topics=[as_offered(shell, name, kind, name in streams) for name, kind in recorded.items()],
        sync=SyncPlan(
            reference=reference,
            others=[name for name in streams if name != reference],
            optional=[
                name
                for name in streams
                if kind_of(types[name]) is Kind.SAMPLE and name != reference
            ],
            threshold_ns=threshold_ns,
        ),
        storage=storage,
        on_simulated_time="/clock" in types,
        about=RunSetup(simulator=None, carla_version=None),
    )


def warn_of_newcomers(shell: Shell) -> None:
    known = set(_published_types(shell))

    def check() -> None:
        for name in set(default_streams(_published_types(shell))) - known:
            known.add(name)
            shell.node.get_logger().warning(
                f"{name} appeared after the start and is left out; name it in topics:=."
            )

    shell.node.create_timer(_SETTLE_S, check)


def as_offered(shell: Shell, name: str, type_name: str, is_stream: bool) -> PlannedTopic:
    """Asks for what every publisher offers, since asking for more would not match them."""
    offers = [info.qos_profile for info in shell.node.get_publishers_info_by_topic(name)]
    durable = [offer.durability == DurabilityPolicy.TRANSIENT_LOCAL for offer in offers]
    if name == topics.TF_STATIC:
        latched = any(durable) or not offers
    else:
        latched = bool(offers) and all(durable) and not is_stream and name != topics.TF
    reliable = all(offer.reliability == ReliabilityPolicy.RELIABLE for offer in offers)
    return PlannedTopic(name=name, type=type_name, latched=latched, reliable=reliable)


def default_streams(types: Mapping[str, str]) -> list[str]:
    """Every image, cloud, IMU, GNSS and odometry topic, but no compressed copy of an image."""
    return [
        name
        for name, kind in sorted(types.items())
        if kind_of(kind) in (Kind.IMAGE, Kind.CLOUD, Kind.SAMPLE)
        and not (kind == cdr.COMPRESSED_IMAGE and name.rpartition("/")[0] in types)
    ]


def _published_types(shell: Shell) -> dict[str, str]:
    return {
        name: kinds[0]
        for name, kinds in shell.node.get_topic_names_and_types()
        if not name.startswith(_OWN_PREFIXES) and shell.node.count_publishers(name)
    }


def await_topics(shell: Shell, needed: list[str]) -> dict[str, str] | None:
    types: dict[str, str] = {}
    changed_s = reminded_s = time.monotonic()
    while not shell.stop.is_set():
        shell.spin_once(0.1)
        now_s, found = time.monotonic(), _published_types(shell)
        if found != types:
            types, changed_s = found, now_s
        missing = [name for name in needed if name not in types]
        if not needed and all(
            kind_of(types[name]) is Kind.SAMPLE for name in default_streams(types)
        ):
            missing = ["an image or a point cloud topic"]
        if not missing and now_s - changed_s > _SETTLE_S:
            return types
        if missing and now_s - reminded_s > _REMIND_S:
            reminded_s = now_s
            shell.node.get_logger().warning(f"Waiting for {', '.join(missing)}.")
    return None


def _choose_reference(asked: str, streams: list[str], types: Mapping[str, str]) -> str:
    clouds = [name for name in streams if kind_of(types[name]) is Kind.CLOUD]
    candidates = clouds or [name for name in streams if types[name] in cdr.PICTURES] or streams
    if asked in streams or (not asked and len(candidates) == 1):
        return asked or candidates[0]
    if not streams:
        raise BadInputError("None of the topics has a header stamp to match on; add a sensor's.")
    cause = f"{asked} has no header stamp" if asked else "The reference is ambiguous"
    raise BadInputError(f"{cause}; set reference:= to one of {', '.join(candidates)}.")


def _has_header(topic: str, type_name: str) -> bool:
    try:
        fields = get_message(type_name).get_fields_and_field_types()
    except (ImportError, AttributeError):
        raise BadInputError(
            f"{topic} has the type {type_name}, which is not installed; source its package."
        ) from None
    return next(iter(fields.values()), None) == "std_msgs/Header"
