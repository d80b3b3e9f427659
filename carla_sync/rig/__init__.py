"""Rig files to validated, fully explicit sensors."""
