"""Vector maps: lanes, lines and areas, made from OpenDRIVE."""
