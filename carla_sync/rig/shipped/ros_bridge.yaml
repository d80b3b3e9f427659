# The sensors that CARLA's ros-bridge spawns by default, with its topics and types.
# Mounts are CARLA's: metres and degrees, x forward, y right, z up.
interface: ros_bridge
scenario: {role_name: ego_vehicle, vehicle: vehicle.tesla.model3}
sensors:
  - {id: rgb_front, type: sensor.camera.rgb, x: 2, z: 2}
  - {id: rgb_view, type: sensor.camera.rgb, x: -4.5, z: 2.8, pitch: -20}
  - id: lidar
    type: sensor.lidar.ray_cast
    z: 2.4
    attributes: &rays
      {range: 50, channels: 32, points_per_second: 320000, upper_fov: 2, lower_fov: -26.8, rotation_frequency: 20}
  - {id: semantic_lidar, type: sensor.lidar.ray_cast_semantic, z: 2.4, attributes: *rays}
  - {id: radar_front, type: sensor.other.radar, x: 2, z: 2, attributes: {vertical_fov: 10}}
  - id: semantic_segmentation_front
    type: sensor.camera.semantic_segmentation
    x: 2
    z: 2
    attributes: &strip {image_size_x: 400, image_size_y: 70}
  - {id: depth_front, type: sensor.camera.depth, x: 2, z: 2, attributes: *strip}
  - {id: dvs_front, type: sensor.camera.dvs, x: 2, z: 2, attributes: *strip}
  - {id: gnss, type: sensor.other.gnss, x: 1, z: 2}
  - {id: imu, type: sensor.other.imu, x: 2, z: 2}
  - {id: collision, type: sensor.other.collision}
  - {id: lane_invasion, type: sensor.other.lane_invasion}
pseudo_sensors:
  - {id: traffic_lights, type: sensor.pseudo.traffic_lights, attach_to: world}
  - {id: objects, type: sensor.pseudo.objects, attach_to: world}
  - {id: actor_list, type: sensor.pseudo.actor_list, attach_to: world}
  - {id: markers, type: sensor.pseudo.markers, attach_to: world}
  - {id: map, type: sensor.pseudo.opendrive_map, attach_to: world}
  - {id: tf, type: sensor.pseudo.tf}
  - {id: objects, type: sensor.pseudo.objects}
  - {id: odometry, type: sensor.pseudo.odom}
  - {id: speedometer, type: sensor.pseudo.speedometer}
  - {id: control, type: actor.pseudo.control}
  - {id: control, type: actor.pseudo.control, attach_to: rgb_view}
