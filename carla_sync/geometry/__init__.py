"""Rigid transforms, handedness and camera models."""
