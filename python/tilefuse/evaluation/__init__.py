"""Evaluates an encoder on downstream tasks, against the same encoder untrained."""

from tilefuse.utils.extras import train_extra

with train_extra():
    from tilefuse.evaluation.encoding import calibrate, features
    from tilefuse.evaluation.report import evaluate
    from tilefuse.evaluation.scores import accuracy, few_label_accuracy

__all__ = ["accuracy", "calibrate", "evaluate", "features", "few_label_accuracy"]
