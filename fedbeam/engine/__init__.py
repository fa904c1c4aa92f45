"""The arithmetic of a round: bytes in, bytes out. It uses neither Beam nor storage.

Only running a graph imports TensorFlow. Reading a plan and adding on the fast path do not.
"""
