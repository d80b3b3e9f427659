"""A bag or a folder as sensors and time-matched frames."""
