"""Writing, splitting and recovering a recording, and its sidecar."""
