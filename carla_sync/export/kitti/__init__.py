"""Exports datasets in the KITTI object layout."""
