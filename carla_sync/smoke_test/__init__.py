"""A short recording, checked against what must hold on any server."""
