"""From a rig to serialised messages: two simulators, one decoder and the tick loop."""
