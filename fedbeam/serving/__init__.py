"""The HTTP server in front of a run.

`serve` runs the rounds. `server` and `app` answer requests. `open_round` holds the files that
clients download and the uploads that they send. `protocols` has the handlers of each kind of run.
"""
