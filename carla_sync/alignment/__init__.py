"""Measures how well a LiDAR's edges line up with a camera's, and corrects their calibration."""
