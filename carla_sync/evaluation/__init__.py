"""Scores a model's predictions against the recorded ground truth."""
