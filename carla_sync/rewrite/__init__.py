"""A copy of a bag with its transforms, intrinsics and stamps corrected."""
