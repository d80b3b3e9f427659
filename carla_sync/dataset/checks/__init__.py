"""Holds the checks that `inspect` reports and that every job applies to the streams it uses."""
