"""Moved to `planning`."""

from carla_sync.simulation.planning import sensor_requests as sensor_requests
