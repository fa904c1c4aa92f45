"""The server side of federated learning, as Apache Beam batch jobs."""

import lazy_loader

__version__ = "0.2.0"

# The public names are in __init__.pyi. Each is imported on first use, as some take seconds.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
