"""How well a LiDAR's edges meet a camera's: one score, one search and one verdict."""
