"""A bag's health: timing, clocks, contents and the report."""
