# The rig of follow_lane.py. Fifty seconds are a lap, with a halt behind the car ahead.
scenario: {duration: 50, walkers: 0}
labels: {RoadLines: 1}
sensors:
  - id: lines
    type: sensor.camera.semantic_segmentation
    x: 0.5
    z: 1.8
    pitch: -20
    attributes: {image_size_x: 192, image_size_y: 108, fov: 110}
  - id: lidar
    type: sensor.lidar.ray_cast
    z: 2.4
    attributes: {channels: 16, upper_fov: 0, lower_fov: -20, range: 30, points_per_second: 40000}
  - {id: collision, type: sensor.other.collision}
  - {id: lane_invasion, type: sensor.other.lane_invasion}
