"""Implements `calibrate rig`, which calibrates every sensor of a vehicle from one drive."""
