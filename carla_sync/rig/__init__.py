"""Loads rig files, checks them, and fills in every value that they leave out."""
