"""Measures speed and memory against baselines that run in the same invocation (`make bench`)."""
