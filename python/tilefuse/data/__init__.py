"""Images for training and evaluation, from folders, shards, array files, tensors and Datasets."""

from tilefuse.utils.extras import train_extra

with train_extra():
    from tilefuse.data.batches import ordered_batches, steps_per_epoch, training_batches
    from tilefuse.data.images import Data, Images
    from tilefuse.data.opening import open_data

__all__ = ["Data", "Images", "open_data", "ordered_batches", "steps_per_epoch", "training_batches"]
