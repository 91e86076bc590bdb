"""The release. Cached plans are keyed by it, since another release may price them otherwise."""

__version__ = "0.2.0"
