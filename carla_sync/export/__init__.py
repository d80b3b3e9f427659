"""Writes datasets in the formats that training frameworks read."""
