scenario: {traffic_density: 0.2, walkers: 2}
sensors:
  - {id: front, type: sensor.camera.rgb, x: 1.5, z: 1.6, attributes: {image_size_x: 32, image_size_y: 18}}
  - {id: top, type: sensor.lidar.ray_cast, z: 2.4, attributes: {channels: 4, range: 40, rotation_frequency: 4, points_per_second: 640}}
