"""Turns a rig into serialised messages, with two simulators, the sensor models and the tick
loop."""
