"""Shows a run, and takes its model out."""
