"""Aligned frames from a bag or a folder, and the files made from them."""
