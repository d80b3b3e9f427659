"""Checks a bag's timing, clocks and contents, and reports what is wrong."""
