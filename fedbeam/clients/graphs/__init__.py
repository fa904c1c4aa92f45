"""Runs a plan's client graph, for simulated clients and for the Python device."""
