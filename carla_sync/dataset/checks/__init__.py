"""Holds the checks of sensor data. `inspect` reports them all, and every other command applies them
to the sensors that it uses."""
