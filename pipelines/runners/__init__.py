"""Runs a Beam job on the runner that the options name."""
