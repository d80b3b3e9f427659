"""Reads a bag or a folder through one interface."""
