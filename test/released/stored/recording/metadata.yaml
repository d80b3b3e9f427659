rosbag2_bagfile_information:
  version: 8
  storage_identifier: mcap
  starting_time:
    nanoseconds_since_epoch: 1050000000
  duration:
    nanoseconds: 950000000
  message_count: 137
  topics_with_message_count:
  - topic_metadata:
      name: /tf_static
      type: tf2_msgs/msg/TFMessage
      serialization_format: cdr
      offered_qos_profiles: "- avoid_ros_namespace_conventions: false\n  deadline:\
        \ {nsec: 0, sec: 0}\n  depth: 1\n  durability: 1\n  history: 1\n  lifespan:\
        \ {nsec: 0, sec: 0}\n  liveliness: 0\n  liveliness_lease_duration: {nsec:\
        \ 0, sec: 0}\n  reliability: 1"
      type_description_hash: ''
    message_count: 1
  - topic_metadata:
      name: /tf
      type: tf2_msgs/msg/TFMessage
      serialization_format: cdr
      offered_qos_profiles: ''
      type_description_hash: ''
    message_count: 20
  - topic_metadata:
      name: /carla/ego_vehicle/odometry
      type: nav_msgs/msg/Odometry
      serialization_format: cdr
      offered_qos_profiles: ''
      type_description_hash: ''
    message_count: 20
  - topic_metadata:
      name: /carla/ego_vehicle/vehicle_status
      type: diagnostic_msgs/msg/DiagnosticArray
      serialization_format: cdr
      offered_qos_profiles: ''
      type_description_hash: ''
    message_count: 20
  - topic_metadata:
      name: /carla/ego_vehicle/front/image
      type: sensor_msgs/msg/Image
      serialization_format: cdr
      offered_qos_profiles: ''
      type_description_hash: ''
    message_count: 4
  - topic_metadata:
      name: /carla/ego_vehicle/front/camera_info
      type: sensor_msgs/msg/CameraInfo
      serialization_format: cdr
      offered_qos_profiles: ''
      type_description_hash: ''
    message_count: 4
  - topic_metadata:
      name: /carla/ego_vehicle/front/boxes
      type: vision_msgs/msg/Detection2DArray
      serialization_format: cdr
      offered_qos_profiles: ''
      type_description_hash: ''
    message_count: 4
  - topic_metadata:
      name: /carla/ego_vehicle/classes/image
      type: sensor_msgs/msg/Image
      serialization_format: cdr
      offered_qos_profiles: ''
      type_description_hash: ''
    message_count: 4
  - topic_metadata:
      name: /carla/ego_vehicle/classes/camera_info
      type: sensor_msgs/msg/CameraInfo
      serialization_format: cdr
      offered_qos_profiles: ''
      type_description_hash: ''
    message_count: 4
  - topic_metadata:
      name: /carla/ego_vehicle/top
      type: sensor_msgs/msg/PointCloud2
      serialization_format: cdr
      offered_qos_profiles: ''
      type_description_hash: ''
    message_count: 4
  - topic_metadata:
      name: /carla/ego_vehicle/radar
      type: sensor_msgs/msg/PointCloud2
      serialization_format: cdr
      offered_qos_profiles: ''
      type_description_hash: ''
    message_count: 4
  - topic_metadata:
      name: /carla/ego_vehicle/imu
      type: sensor_msgs/msg/Imu
      serialization_format: cdr
      offered_qos_profiles: ''
      type_description_hash: ''
    message_count: 20
  - topic_metadata:
      name: /carla/ego_vehicle/gnss
      type: sensor_msgs/msg/NavSatFix
      serialization_format: cdr
      offered_qos_profiles: ''
      type_description_hash: ''
    message_count: 20
  - topic_metadata:
      name: /carla/ego_vehicle/objects
      type: vision_msgs/msg/Detection3DArray
      serialization_format: cdr
      offered_qos_profiles: ''
      type_description_hash: ''
    message_count: 4
  - topic_metadata:
      name: /sync/frames
      type: diagnostic_msgs/msg/DiagnosticArray
      serialization_format: cdr
      offered_qos_profiles: ''
      type_description_hash: ''
    message_count: 4
  compression_format: ''
  compression_mode: ''
  relative_file_paths:
  - data_0.mcap
  files:
  - path: data_0.mcap
    starting_time:
      nanoseconds_since_epoch: 1050000000
    duration:
      nanoseconds: 950000000
    message_count: 137
  custom_data: null
  ros_distro: carla_sync
