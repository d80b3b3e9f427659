"""A small ray-cast street that needs no server, and gives CARLA's raw formats."""
