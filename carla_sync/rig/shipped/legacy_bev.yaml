# For models trained on CARLA 0.9.15's default LiDAR: 32 channels, 10 m, half a turn a tick.
scenario: {tick_hz: 20}
sensors:
  - {id: lidar_top, type: sensor.lidar.ray_cast, z: 2.5, yaw: -90, sweep: tick}
  - {id: imu, type: sensor.other.imu}
  - {id: gnss, type: sensor.other.gnss}
