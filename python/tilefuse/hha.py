"""The public import path of `encode_hha`."""

from tilefuse.views.hha import encode_hha

__all__ = ["encode_hha"]
