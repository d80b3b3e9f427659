"""The recorder node, and the storages that it writes through."""
