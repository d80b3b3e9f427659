"""Lists every attribute that shapes a sensor's data, with its limits and its default.

The defaults are those of CARLA 0.9.15, and are set explicitly on every release.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum

from carla_sync.files.config import shown, suggestion
from carla_sync.rig import scalars

AttributeValue = bool | int | float | str


class SensorType(str, Enum):
    RGB = "sensor.camera.rgb"
    DEPTH = "sensor.camera.depth"
    SEMANTIC = "sensor.camera.semantic_segmentation"
    INSTANCE = "sensor.camera.instance_segmentation"
    DVS = "sensor.camera.dvs"
    LIDAR = "sensor.lidar.ray_cast"
    SEMANTIC_LIDAR = "sensor.lidar.ray_cast_semantic"
    RADAR = "sensor.other.radar"
    IMU = "sensor.other.imu"
    GNSS = "sensor.other.gnss"
    COLLISION = "sensor.other.collision"
    LANE_INVASION = "sensor.other.lane_invasion"

    @property
    def family(self) -> str:
        """Returns the kind of sensor, such as camera, lidar, radar or imu."""
        return self.value.replace(".other", "").split(".")[1]

    @property
    def is_camera(self) -> bool:
        return self.family == "camera"

    @property
    def is_lidar(self) -> bool:
        return self.family == "lidar"

    @property
    def sees_scene(self) -> bool:
        """Says whether this is a camera, LiDAR or radar that reports at a steady rate."""
        return self.family in ("camera", "lidar", "radar") and not self.is_event

    @property
    def is_event(self) -> bool:
        """Says whether this type of sensor reports only when something happens, such as a
        collision. Such a sensor has no rate, and is not synchronised with the others."""
        return self.family in ("collision", "lane_invasion") or self is SensorType.DVS


@dataclass(frozen=True)
class Attribute:
    """Describes one attribute of a CARLA blueprint: its default, its parser and its limits."""

    # None where only CARLA 0.10 has the attribute: it is set only if the rig gives it.
    default: AttributeValue | None
    read: Callable[[object], AttributeValue] = scalars.number
    low: float = -math.inf
    high: float = math.inf
    # CARLA's own default on the releases where it is not ours.
    differs: Mapping[str, AttributeValue] = field(default_factory=dict)
    # If true, carla_sync applies it and sets the simulator's own to zero, so that a seed repeats
    # it.
    ours: bool = False

    def parse(self, text: object) -> AttributeValue:
        value = self.read(text)
        if not isinstance(value, str) and not self.low <= value <= self.high:
            span = f"at least {self.low:g}"
            if self.high < math.inf:
                span = f"from {self.low:g} to {self.high:g}"
            raise ValueError(f"{shown(text)} is out of range; it must be {span}")
        return value


def _exposure_mode(text: object) -> str:
    mode = str(text).strip().lower()
    if mode not in ("histogram", "manual"):
        raise ValueError(f"{shown(text)} is not an exposure mode; use histogram or manual")
    return mode


def _name(text: object) -> str:
    if not isinstance(text, str) or not text.strip():
        raise ValueError(f"{shown(text)} is not a name")
    return text.strip()


def _real(
    default: float | None, low: float = 0, high: float = math.inf, *, ue5: float | None = None
) -> Attribute:
    differs = {} if ue5 is None else {"0.10": ue5}
    return Attribute(
        None if default is None else float(default), scalars.number, low, high, differs
    )


def _count(default: int, high: int, *, ue5: int | None = None) -> Attribute:
    return Attribute(default, scalars.integer, 1, high, {} if ue5 is None else {"0.10": ue5})


def _noise(default: float = 0.0, low: float = 0, high: float = math.inf) -> Attribute:
    return Attribute(default, scalars.number, low, high, ours=True)


_ANY = -math.inf
_TICK = {"sensor_tick": _real(0, 0, 100)}
_SEED = {"noise_seed": Attribute(0, scalars.integer, 0, 2**31 - 1, ours=True)}
_CAMERA = _TICK | {
    "image_size_x": _count(800, 8192),
    "image_size_y": _count(600, 8192),
    "fov": _real(90, 0.1, 170),
    "lens_circle_multiplier": _real(0, 0, 10),
    "lens_circle_falloff": _real(5, 0, 10),
    "lens_k": _real(-1, _ANY),
    "lens_kcube": _real(0, _ANY),
    "lens_x_size": _real(0.08, 0, 1),
    "lens_y_size": _real(0.08, 0, 1),
}
_RGB = _CAMERA | {
    "enable_postprocess_effects": Attribute(True, scalars.boolean),
    "exposure_mode": Attribute("histogram", _exposure_mode),
    "gamma": Attribute(2.2, low=0.01, differs={"0.9.14": 2.4, "0.10": 1.2}),
    "shutter_speed": Attribute(200.0, scalars.shutter_speed, differs={"0.10": 15}),
    "iso": _real(100, 1, ue5=300000),
    "fstop": _real(1.4, 0.1, ue5=9.8),
    "exposure_compensation": _real(0, _ANY, ue5=1.5),
    "exposure_min_bright": _real(10, _ANY, ue5=0),
    "exposure_max_bright": _real(12, _ANY, ue5=20),
    "exposure_speed_up": _real(3),
    "exposure_speed_down": _real(1),
    "calibration_constant": _real(16),
    "motion_blur_intensity": _real(0.45, 0, 1, ue5=0.5),
    "motion_blur_max_distortion": _real(0.35, ue5=5),
    "motion_blur_min_object_screen_size": _real(0.1, ue5=0),
    "bloom_intensity": _real(0.675, ue5=0),
    "lens_flare_intensity": _real(0.1, ue5=0.2),
    "focal_distance": _real(1000, ue5=250),
    "min_fstop": _real(1.2),
    "blade_count": _count(5, 16),
    "blur_amount": _real(1),
    "blur_radius": _real(0),
    "slope": _real(0.88, 0, 1),
    "toe": _real(0.55, 0, 1),
    "shoulder": _real(0.26, 0, 1),
    "black_clip": _real(0, 0, 1),
    "white_clip": _real(0.04, 0, 1),
    "temp": _real(6500, ue5=7700),
    "tint": _real(0, _ANY, ue5=-0.15),
    "chromatic_aberration_intensity": _real(0, ue5=0.15),
    "chromatic_aberration_offset": _real(0),
    "highlight_contrast_scale": _real(None, ue5=0.7),
    "shadow_constrast_scale": _real(None, ue5=0.65),  # CARLA's spelling
    "sensor_width": _real(None, ue5=24.576),
    "tone_curve_amount": _real(None, ue5=1),
    "vignette_intensity": _real(None, ue5=0.7),
    "post_process_profile": Attribute(None, _name),
}
_DVS = {
    "positive_threshold": _real(0.3, 0.01),
    "negative_threshold": _real(0.3, 0.01),
    "sigma_positive_threshold": _real(0),
    "sigma_negative_threshold": _real(0),
    "refractory_period_ns": Attribute(0, scalars.integer, 0, 2**31 - 1),
    "use_log": Attribute(True, scalars.boolean),
    "log_eps": _real(0.001, 1e-9),
}
_RAYS = _TICK | {
    "channels": _count(32, 1024, ue5=64),
    "points_per_second": _count(56000, 100_000_000, ue5=600000),
    "range": _real(10, 0.1, 10_000, ue5=50),
    "rotation_frequency": _real(10, 0.01, 1000, ue5=60),
    "upper_fov": _real(10, -90, 90),
    "lower_fov": _real(-30, -90, 90),
    "horizontal_fov": _real(360, 0.1, 360),
}
_RETURNS = {
    "atmosphere_attenuation_rate": _real(0.004),
    "dropoff_general_rate": _noise(0.45, 0, 1),
    "dropoff_intensity_limit": _noise(0.8, 0, 1),
    "dropoff_zero_intensity": _noise(0.4, 0, 1),
    "noise_stddev": _noise(),
}
_RADAR = {
    "horizontal_fov": _real(30, 0.1, 179),
    "vertical_fov": _real(30, 0.1, 179),
    "range": _real(100, 0.1, 10_000),
    "points_per_second": _count(1500, 10_000_000),
    "noise_seed": Attribute(0, scalars.integer, 0, 2**31 - 1),
}
_IMU = {
    f"noise_{name}_{axis}": _noise(low=low)
    for name, low in (("accel_stddev", 0), ("gyro_stddev", 0), ("gyro_bias", _ANY))
    for axis in "xyz"
}
_GNSS = {
    f"noise_{axis}_{name}": _noise(low=low)
    for name, low in (("stddev", 0), ("bias", _ANY))
    for axis in ("lat", "lon", "alt")
}

ATTRIBUTES: Mapping[SensorType, Mapping[str, Attribute]] = {
    SensorType.RGB: _RGB,
    SensorType.DEPTH: _CAMERA,
    SensorType.SEMANTIC: _CAMERA,
    SensorType.INSTANCE: _CAMERA,
    SensorType.DVS: _RGB | _DVS,
    SensorType.LIDAR: _RAYS | _RETURNS | _SEED,
    SensorType.SEMANTIC_LIDAR: _RAYS,
    SensorType.RADAR: _TICK | _RADAR,
    SensorType.IMU: _TICK | _IMU | _SEED,
    SensorType.GNSS: _TICK | _GNSS | _SEED,
    SensorType.COLLISION: {},
    SensorType.LANE_INVASION: {},
}
# An RGB camera's exposure, colour and lens effects.
CAMERA_LOOK = ATTRIBUTES[SensorType.RGB].keys() - ATTRIBUTES[SensorType.DEPTH].keys()

# Names that tutorials and other tools use, and that no CARLA blueprint has.
_MISNOMERS = {
    "drop_prob": "dropoff_general_rate",
    "post_process": "enable_postprocess_effects",
    "tick_interval": "sensor_tick",
    "width": "image_size_x",
    "height": "image_size_y",
}


def parse_attribute(sensor_type: SensorType, name: str, text: object) -> AttributeValue:
    table = ATTRIBUTES[sensor_type]
    if name in table:
        return table[name].parse(text)
    real_name = _MISNOMERS.get(name, name)
    owners = [kind.value for kind, known in ATTRIBUTES.items() if real_name in known]
    if real_name in table:
        fix = f"CARLA calls it {real_name}"
    elif owners:
        fix = f"{real_name} belongs to {owners[0]}, so remove it"
    else:
        fix = suggestion(name, table) if table else "this sensor takes no attributes, so remove it"
    raise ValueError(f"{sensor_type.value} has no such attribute; {fix}")
