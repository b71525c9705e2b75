"""`tilefuse bench train`: times `Trainer.fit` from JPEG files, beside lightly's recipes.

A case is one method at one size, a contender is one way to train it, and a trial is one contender's run in a
process of its own. Unlike the rest of `tilefuse.bench`, this needs the train extra.
"""
