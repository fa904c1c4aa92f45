"""Executes plans: bytes in, bytes out. It knows neither Beam nor storage.

Only running a graph imports TensorFlow. Reading a plan and adding on the fast path do not.
"""
