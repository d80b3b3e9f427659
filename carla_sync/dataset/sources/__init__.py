"""A bag or a folder, behind one interface."""
