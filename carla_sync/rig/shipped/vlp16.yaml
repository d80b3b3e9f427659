# A Velodyne VLP-16 whose noise grows with range, and one camera.
sensors:
  - id: lidar_top
    type: sensor.lidar.ray_cast
    z: 2.0
    range_noise_k: 0.000012
    attributes:
      channels: 16
      range: 100
      rotation_frequency: 10
      points_per_second: 300000
      upper_fov: 15
      lower_fov: -15
      noise_stddev: 0.025
      dropoff_general_rate: 0.05
  - id: rgb_front
    type: sensor.camera.rgb
    x: 1.0
    z: 1.7
    attributes: {image_size_x: 1280, image_size_y: 720, fov: 90}
  - {id: imu, type: sensor.other.imu}
