"""The sync node, which synchronises sensors to a reference sensor's timestamps."""
