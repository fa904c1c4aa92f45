"""Compiles TensorFlow Federated computations and analytics queries into plans."""

import lazy_loader

# Imported on first use, so that `plan_parts` works where TFF is not installed.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
