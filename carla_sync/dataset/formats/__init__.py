"""PCD and PNG files, and other tools' calibration files."""
