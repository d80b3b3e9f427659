"""The matching rule and its statistics: integers in, integers out."""
