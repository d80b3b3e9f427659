"""CARLA's blueprints and their defaults, kept apart from the product's own table on purpose."""

# ruff: noqa: C408

# In the order of their numbers on the wire. A tuple is a colour.
_TYPES = (bool, int, float, str, tuple)

_SENSOR = dict(sensor_tick=0.0, role_name="front", ros_name="")
_CAMERA = _SENSOR | dict(
    image_size_x=800, image_size_y=600, fov=90.0,
    lens_circle_multiplier=0.0, lens_circle_falloff=5.0, lens_k=-1.0, lens_kcube=0.0,
    lens_x_size=0.08, lens_y_size=0.08,
)  # fmt: skip
_RGB = _CAMERA | dict(
    enable_postprocess_effects=True, exposure_mode="histogram", gamma=2.2,
    shutter_speed=200.0, iso=100.0, fstop=1.4, exposure_compensation=0.0,
    exposure_min_bright=10.0, exposure_max_bright=12.0,
    exposure_speed_up=3.0, exposure_speed_down=1.0, calibration_constant=16.0,
    motion_blur_intensity=0.45, motion_blur_max_distortion=0.35,
    motion_blur_min_object_screen_size=0.1, bloom_intensity=0.675, lens_flare_intensity=0.1,
    focal_distance=1000.0, min_fstop=1.2, blade_count=5, blur_amount=1.0, blur_radius=0.0,
    slope=0.88, toe=0.55, shoulder=0.26, black_clip=0.0, white_clip=0.04, temp=6500.0, tint=0.0,
    chromatic_aberration_intensity=0.0, chromatic_aberration_offset=0.0,
)  # fmt: skip
_RGB_UE5 = dict(
    gamma=1.2, shutter_speed=15.0, iso=300000.0, fstop=9.8, exposure_compensation=1.5,
    exposure_min_bright=0.0, exposure_max_bright=20.0,
    motion_blur_intensity=0.5, motion_blur_max_distortion=5.0,
    motion_blur_min_object_screen_size=0.0, bloom_intensity=0.0, lens_flare_intensity=0.2,
    focal_distance=250.0, temp=7700.0, tint=-0.15, chromatic_aberration_intensity=0.15,
    highlight_contrast_scale=0.7, shadow_constrast_scale=0.65, sensor_width=24.576,
    tone_curve_amount=1.0, vignette_intensity=0.7, scene_color_tint=(255, 255, 255),
    post_process_profile="default",
)  # fmt: skip
_RGB_1_0 = _CAMERA | dict(enable_postprocess_effects=True, post_process_profile="")
_DVS = dict(
    positive_threshold=0.3, negative_threshold=0.3, sigma_positive_threshold=0.0,
    sigma_negative_threshold=0.0, refractory_period_ns=0, use_log=True, log_eps=0.001,
)  # fmt: skip
_RAYS = _SENSOR | dict(
    channels=32, points_per_second=56000, range=10.0, rotation_frequency=10.0,
    upper_fov=10.0, lower_fov=-30.0, horizontal_fov=360.0,
)  # fmt: skip
_RAYS_UE5 = dict(channels=64, points_per_second=600000, range=50.0, rotation_frequency=60.0)
_RETURNS = dict(
    atmosphere_attenuation_rate=0.004, dropoff_general_rate=0.45, dropoff_intensity_limit=0.8,
    dropoff_zero_intensity=0.4, noise_stddev=0.0, noise_seed=0,
)  # fmt: skip
_RADAR = dict(horizontal_fov=30.0, vertical_fov=30.0, range=100.0, points_per_second=1500)
_IMU = {f"noise_{n}_{a}": 0.0 for n in ("accel_stddev", "gyro_stddev", "gyro_bias") for a in "xyz"}
_GNSS = {f"noise_{a}_{n}": 0.0 for a in ("lat", "lon", "alt") for n in ("stddev", "bias")}
_VEHICLE = dict(role_name="autopilot", color=(17, 37, 103))
_PAINTS = ["17,37,103", "200,30,30", "240,240,240"]

BICYCLE = "vehicle.diamondback.century"


def defaults(profile):
    """Each blueprint's attributes, by its id."""
    rays = _RAYS | (_RAYS_UE5 if profile.ue5 else {})
    seeded = _SENSOR | dict(noise_seed=0)
    vehicles = ["vehicle.audi.tt", BICYCLE, "vehicle.lincoln.mkz_2017", "vehicle.tesla.model3"]
    if profile.ue5:
        vehicles = ["vehicle.dodge.charger", "vehicle.lincoln.mkz"]
    rgb = _RGB | (_RGB_UE5 if profile.ue5 else {})
    return {
        "sensor.camera.rgb": _RGB_1_0 if profile.is_1_0 else rgb,
        "sensor.camera.dvs": (_RGB_1_0 if profile.is_1_0 else rgb) | _DVS,
        "sensor.camera.depth": _CAMERA,
        "sensor.camera.semantic_segmentation": _CAMERA,
        "sensor.camera.instance_segmentation": _CAMERA,
        "sensor.lidar.ray_cast": rays | _RETURNS,
        "sensor.lidar.ray_cast_semantic": rays,
        "sensor.other.radar": seeded | _RADAR,
        "sensor.other.imu": seeded | _IMU,
        "sensor.other.gnss": seeded | _GNSS,
        "sensor.other.collision": dict(role_name="front"),
        "sensor.other.lane_invasion": dict(role_name="front"),
        **{
            name: _VEHICLE | dict(number_of_wheels=2 if name == BICYCLE else 4) for name in vehicles
        },
        **{f"walker.pedestrian.000{n}": dict(role_name="pedestrian") for n in (1, 2)},
        "controller.ai.walker": dict(role_name="default"),
        "static.prop.mesh": dict(role_name="prop", mesh_path="", scale=1.0),
    }


def definitions(profile):
    return [
        [uid, name, name.replace(".", ","), _attributes(profile, attributes)]
        for uid, (name, attributes) in enumerate(defaults(profile).items(), 1)
    ]


def description(profile, name, **changes):
    """What a client sends to spawn this blueprint."""
    return [0, name, [a[:3] for a in _attributes(profile, defaults(profile)[name] | changes)]]


def values(profile, description):
    readers = (lambda text: text.lower() == "true", int, float, str, str)
    return {
        name: readers[kind - profile.first_attribute_type](text)
        for name, kind, text in description[2]
    }


def _attributes(profile, attributes):
    listed = []
    for name, value in attributes.items():
        kind = profile.first_attribute_type + _TYPES.index(type(value))
        recommended = _PAINTS if isinstance(value, tuple) else []
        text = ",".join(map(str, value)) if recommended else str(value).lower()
        listed.append([name, kind, text, recommended or [text], True, False])
    return listed
