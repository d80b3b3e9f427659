"""Reading a config file; claiming, writing and finishing an output."""
