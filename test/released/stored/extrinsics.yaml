# camera_from_lidar takes a point in the LiDAR's frame to the camera's optical frame (x right,
# y down, z forward), in metres. tf needs the other direction, with the LiDAR as the parent:
#   ros2 run tf2_ros static_transform_publisher <the arguments below>
camera_frame: ego_vehicle/front_optical
lidar_frame: ego_vehicle/top
camera_from_lidar:
- [-0.999396683, -0.034731203, -0.000120633, -0.123145635]
- [0.000116088, 0.000132884, -0.999999984, -0.179376085]
- [0.034731218, -0.999396681, -0.000128772, -0.095857266]
- [0.0, 0.0, 0.0, 1.0]
lidar_from_camera:
- [-0.999396683, 0.000116088, 0.034731218, -0.119721276]
- [-0.034731203, 0.000132884, -0.999396681, -0.100052593]
- [-0.000120633, -0.999999984, -0.000128772, -0.179403282]
- [0.0, 0.0, 0.0, 1.0]
standard_deviations:
  rotation_deg: [0.027236, 0.023537, 0.047745]
  translation_m: [0.00111, 0.001701, 0.000393]
static_transform_publisher: --x -0.119721276 --y -0.100052593 --z -0.179403282 --qx -0.012239337 --qy 0.707046381 --qz -0.706953857 --qw 0.012323043 --frame-id ego_vehicle/top --child-frame-id ego_vehicle/front_optical
undetermined: []
held_out_centre_error_m: 0.001557
start: {source: the recorded transform, error: 0.001248, improved: false}
plate_size_m: [0.9, 0.7]
plate_offset_m: [0.0, 0.0]
views:
  '000000': {centre_error_m: 0.0011, held_out_centre_error_m: 0.0013, normal_error_deg: 0.12}
  '000001': {centre_error_m: 0.001, held_out_centre_error_m: 0.0013, normal_error_deg: 0.03}
  '000002': {centre_error_m: 0.0023, held_out_centre_error_m: 0.0029, normal_error_deg: 0.02}
  '000003': {centre_error_m: 0.0003, held_out_centre_error_m: 0.0003, normal_error_deg: 0.01}
  '000004': {centre_error_m: 0.0014, held_out_centre_error_m: 0.0017, normal_error_deg: 0.1}
  '000005': {centre_error_m: 0.0009, held_out_centre_error_m: 0.0018, normal_error_deg: 0.04}
left_out: {}
left_out_counts: {}
warnings: []
