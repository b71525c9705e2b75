"""Pickled calls of earlier releases look for `Call` in this module."""

from tilefuse.opinfo.core import Call as Call
