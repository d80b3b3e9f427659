# A front camera with labels, a dense roof LiDAR, an IMU and GNSS.
# Mounts are CARLA's: metres and degrees, x forward, y right, z up.
sync: {reference: lidar_top, threshold_ms: 50}
sensors:
  - id: rgb_front
    type: sensor.camera.rgb
    x: 2.5
    z: 1.2
    attributes: {image_size_x: 1280, image_size_y: 720, fov: 100}
  - id: semantic_front
    type: sensor.camera.semantic_segmentation
    x: 2.5
    z: 1.2
    attributes: {image_size_x: 1280, image_size_y: 720, fov: 100}
  - id: lidar_top
    type: sensor.lidar.ray_cast
    z: 2.5
    attributes:
      channels: 128
      range: 150
      rotation_frequency: 10
      points_per_second: 1000000
      noise_stddev: 0.025
      dropoff_general_rate: 0.05
  - {id: imu, type: sensor.other.imu}
  - {id: gnss, type: sensor.other.gnss}
