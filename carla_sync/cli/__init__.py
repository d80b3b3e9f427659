"""Parses the command line and prints results. Commands import lazily, so --help is quick."""
