"""Shows a bag or an unpacked folder: in Rerun, or as a video."""
