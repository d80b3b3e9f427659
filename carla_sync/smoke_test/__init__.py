"""Makes a short recording, and checks it against what must hold on any CARLA server."""
