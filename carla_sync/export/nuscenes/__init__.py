"""Exports datasets in the nuScenes format."""
