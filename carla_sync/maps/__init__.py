"""Builds vector maps of lanes, lines and areas from OpenDRIVE."""
