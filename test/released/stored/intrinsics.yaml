image_width: 960
image_height: 540
camera_name: front
camera_matrix:
  rows: 3
  cols: 3
  data: [573.2444939633954, 0.0, 480.59274308423466, 0.0, 573.2980898157513, 269.9165936465056, 0.0, 0.0, 1.0]
distortion_model: plumb_bob
distortion_coefficients:
  rows: 1
  cols: 5
  data: [-0.006658106010661642, 0.04382665126209712, 7.672655057329351e-05, 0.00016405159680247042, -0.07300399231463599]
rectification_matrix:
  rows: 3
  cols: 3
  data: [1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0]
projection_matrix:
  rows: 3
  cols: 4
  data: [573.2444939633954, 0.0, 480.59274308423466, 0.0, 0.0, 573.2980898157513, 269.9165936465056, 0.0, 0.0, 0.0, 1.0, 0.0]
standard_deviations:
  fx: 1.906043
  fy: 1.9258
  cx: 2.172706
  cy: 1.720138
  distortion_coefficients: [0.012481, 0.095293, 0.001168, 0.001522, 0.274186]
undetermined: []
rms_px: 0.034201
held_out_rms_px: 0.053707
coverage: 0.149
start: {source: the recorded intrinsics, error: 0.034347, improved: false}
views:
  '000000': {rms_px: 0.037, held_out_rms_px: 0.038}
  '000001': {rms_px: 0.025, held_out_rms_px: 0.103}
  '000002': {rms_px: 0.037, held_out_rms_px: 0.037}
  '000003': {rms_px: 0.033, held_out_rms_px: 0.035}
  '000004': {rms_px: 0.031, held_out_rms_px: 0.032}
  '000005': {rms_px: 0.04, held_out_rms_px: 0.04}
left_out: {}
left_out_counts: {}
warnings: ['The views cover only 15% of the image, and distortion is a guess outside that; add views near the edges and corners.']
