# The nuScenes layout and channel names: six cameras, a 32-beam LiDAR and five radars.
# Mounts are measured from mid-body, CARLA's vehicle origin, and clear a saloon's roof and bumpers.
sync: {reference: LIDAR_TOP, threshold_ms: 50}
sensors:
  - id: LIDAR_TOP
    type: sensor.lidar.ray_cast
    x: -0.4
    z: 1.84
    yaw: 90  # nuScenes' LiDAR has x to the right
    attributes:
      channels: 32
      range: 100
      rotation_frequency: 20
      points_per_second: 695000
      upper_fov: 10.67
      lower_fov: -30.67
      noise_stddev: 0.02
      dropoff_general_rate: 0.05
  - &camera
    id: CAM_FRONT
    type: sensor.camera.rgb
    x: 0.35
    z: 1.6
    rate_hz: 12
    attributes: {image_size_x: 1600, image_size_y: 900, fov: 70}
  - {<<: *camera, id: CAM_FRONT_LEFT, x: 0.2, y: -0.5, yaw: -55}
  - {<<: *camera, id: CAM_FRONT_RIGHT, x: 0.2, y: 0.5, yaw: 55}
  - {<<: *camera, id: CAM_BACK_LEFT, x: -0.3, y: -0.5, yaw: -110}
  - {<<: *camera, id: CAM_BACK_RIGHT, x: -0.3, y: 0.5, yaw: 110}
  - <<: *camera
    id: CAM_BACK
    x: -1.3
    yaw: 180
    attributes: {image_size_x: 1600, image_size_y: 900, fov: 110}
  - &radar
    id: RADAR_FRONT
    type: sensor.other.radar
    x: 2.5
    z: 0.5
    rate_hz: 13
    attributes: {horizontal_fov: 90, vertical_fov: 10, range: 250, points_per_second: 3000}
  - {<<: *radar, id: RADAR_FRONT_LEFT, x: 1.1, y: -1.1, z: 0.8, yaw: -90}
  - {<<: *radar, id: RADAR_FRONT_RIGHT, x: 1.1, y: 1.1, z: 0.8, yaw: 90}
  - {<<: *radar, id: RADAR_BACK_LEFT, x: -2.5, y: -0.6, yaw: -175}
  - {<<: *radar, id: RADAR_BACK_RIGHT, x: -2.5, y: 0.6, yaw: 175}
  - {id: imu, type: sensor.other.imu}
  - {id: gnss, type: sensor.other.gnss}
