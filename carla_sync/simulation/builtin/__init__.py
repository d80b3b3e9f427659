"""The built-in simulator ray-casts a small street, needs no server, and gives CARLA's raw
formats."""
