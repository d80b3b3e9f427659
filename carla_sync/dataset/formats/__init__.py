"""Reads and writes PCD and PNG files, and the calibration files of other tools."""
