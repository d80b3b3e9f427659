"""The bridge node, which runs a simulator and publishes its sensors."""
