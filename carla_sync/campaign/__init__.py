"""Many scenarios over many servers."""
