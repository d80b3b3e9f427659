"""Looks up transforms, and finds which frames are the vehicle and its world."""
