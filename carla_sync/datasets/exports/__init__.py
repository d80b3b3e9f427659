"""Bags as nuScenes, KITTI and bird's-eye datasets."""
