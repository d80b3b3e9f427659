"""Datasets in the formats that trainers read."""
