"""What is wrong with a bag, as findings and as a page."""
