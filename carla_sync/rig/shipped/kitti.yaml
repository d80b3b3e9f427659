# KITTI's colour stereo pair (0.54 m apart, focal length 721 px) and its 64-beam LiDAR.
sync: {reference: velodyne, threshold_ms: 50}
sensors:
  - id: velodyne
    type: sensor.lidar.ray_cast
    z: 1.73
    attributes:
      channels: 64
      range: 120
      rotation_frequency: 10
      points_per_second: 1300000
      upper_fov: 2
      lower_fov: -24.8
      noise_stddev: 0.02
      dropoff_general_rate: 0.05
  - &camera
    id: image_2
    type: sensor.camera.rgb
    x: 0.27
    y: -0.06
    z: 1.65
    attributes: {image_size_x: 1242, image_size_y: 375, fov: 81.44}
  - {<<: *camera, id: image_3, y: 0.48}
  - {id: imu, type: sensor.other.imu, x: -0.81, y: -0.32, z: 0.93}
  - {id: gnss, type: sensor.other.gnss, x: -0.81, y: -0.32, z: 0.93}
