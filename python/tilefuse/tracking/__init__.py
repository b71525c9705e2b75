"""Tracks masks and keypoints through a clip by propagating first-frame labels along encoder features."""

from tilefuse.utils.extras import train_extra

with train_extra():
    from tilefuse.tracking.run import track
    from tilefuse.tracking.start import save_first_frame
    from tilefuse.tracking.tracker import Tracker

__all__ = ["Tracker", "save_first_frame", "track"]
