"""Records many scenarios in parallel, on several CARLA servers or the built-in simulator."""
