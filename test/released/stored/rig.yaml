scenario: {duration: 1.0, seed: 3, traffic_density: 0.5, walkers: 5}
sensors:
  - {id: front, type: sensor.camera.rgb, x: 1.5, z: 1.6, rate_hz: 4, attributes: {image_size_x: 64, image_size_y: 36, fov: 100}}
  - {id: classes, type: sensor.camera.semantic_segmentation, x: 1.5, z: 1.6, rate_hz: 4, attributes: {image_size_x: 64, image_size_y: 36, fov: 100}}
  - {id: top, type: sensor.lidar.ray_cast, z: 2.4, yaw: -90, attributes: {channels: 8, range: 40, rotation_frequency: 4, points_per_second: 2560}}
  - {id: radar, type: sensor.other.radar, x: 2.3, z: 0.8, attributes: {points_per_second: 200}}
  - {id: imu, type: sensor.other.imu}
  - {id: gnss, type: sensor.other.gnss}
