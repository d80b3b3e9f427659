# For trying calibration with `--simulator builtin`: a board of 7x5 inner corners and 0.1 m
# squares, held still in twelve poses before a 16-channel LiDAR and a slightly askew camera.
scenario: {map: checkerboard, duration: 24}
sensors:
  - id: lidar_top
    type: sensor.lidar.ray_cast
    x: 1.0
    z: 1.9
    attributes:
      channels: 16
      range: 100
      rotation_frequency: 5
      points_per_second: 144000
      upper_fov: 15
      lower_fov: -15
      noise_stddev: 0.02
      dropoff_general_rate: 0.05
  - id: rgb_front
    type: sensor.camera.rgb
    x: 1.1
    y: 0.12
    z: 1.72
    roll: 1.0
    pitch: 2.5
    yaw: -2.0
    attributes: {image_size_x: 1280, image_size_y: 720, fov: 80}
