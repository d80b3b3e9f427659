"""The back end for a CARLA server, on the official client."""
