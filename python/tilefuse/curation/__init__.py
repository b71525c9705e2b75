"""Near-duplicate removal, the first step of DINOv2's data curation."""

from tilefuse.curation.folder import Curation, deduplicate
from tilefuse.curation.similarity import near_duplicates

__all__ = ["Curation", "deduplicate", "near_duplicates"]
