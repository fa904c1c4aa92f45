"""The steps of a round: plain functions, and the PTransforms that wire them up."""

import lazy_loader

# Lazily, so that the plain functions can be used without Beam.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
