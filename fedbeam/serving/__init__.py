"""The HTTP server in front of a run.

`serve` runs the rounds, `server` and `app` answer requests, `open_round` holds what clients
download and upload, and each module of `protocols` maps a set of URLs onto that.
"""
