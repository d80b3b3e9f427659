"""Provides rigid transforms, trajectories, boxes, camera models and CARLA's axis conversion."""
