"""Pickled results of earlier releases look for `Target` in this module."""

from tilefuse.opinfo.core import Target as Target
