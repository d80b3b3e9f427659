"""Presents a bag or a folder as sensors and time-matched frames."""
