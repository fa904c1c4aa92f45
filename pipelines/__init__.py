"""The verbs that run Beam jobs. `fedbeam` exports them."""

import logging

# Where only some of Google's libraries are installed, Beam logs a warning about BigQuery as it
# loads. With no handler, that would configure the caller's logging.
logging.root.addHandler(_quiet := logging.NullHandler())
try:
    import apache_beam  # noqa: F401
finally:
    logging.root.removeHandler(_quiet)
