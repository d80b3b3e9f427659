"""Runs a rig on a CARLA server, through the official client."""
