"""The tf buffer, and which frames are the vehicle and its world."""
