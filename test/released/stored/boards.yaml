scenario: {map: checkerboard, duration: 12, tick_hz: 1}
recording: {boxes: none}
sensors:
  - {id: front, type: sensor.camera.rgb, x: 1.1, y: 0.12, z: 1.72, yaw: -2, attributes: {image_size_x: 960, image_size_y: 540, fov: 80}}
  - {id: top, type: sensor.lidar.ray_cast, x: 1, z: 1.9, yaw: -90, attributes: {channels: 16, upper_fov: 15, lower_fov: -15, rotation_frequency: 0.5, points_per_second: 14400, dropoff_general_rate: 0, dropoff_zero_intensity: 0}}
