"""Reads, rewrites and runs TensorFlow graphs, whatever their part in a plan."""
