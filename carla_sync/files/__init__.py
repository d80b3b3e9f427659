"""Reads config files, and writes outputs safely."""
