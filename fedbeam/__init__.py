"""The server side of federated learning, as Apache Beam batch jobs."""

__version__ = "0.1.0"
