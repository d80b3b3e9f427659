image_width: 64
image_height: 36
camera_name: classes
camera_matrix:
  rows: 3
  cols: 3
  data: [26.85118819767296, 0.0, 31.5, 0.0, 26.85118819767296, 17.5, 0.0, 0.0, 1.0]
distortion_model: plumb_bob
distortion_coefficients:
  rows: 1
  cols: 5
  data: [0.0, 0.0, 0.0, 0.0, 0.0]
rectification_matrix:
  rows: 3
  cols: 3
  data: [1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0]
projection_matrix:
  rows: 3
  cols: 4
  data: [26.85118819767296, 0.0, 31.5, 0.0, 0.0, 26.85118819767296, 17.5, 0.0, 0.0, 0.0, 1.0, 0.0]
