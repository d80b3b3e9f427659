"""`calibrate rig`: every sensor of a vehicle from one drive."""
