"""From a rig to serialised messages: two simulators, a module per sensor, and the tick loop."""
