"""Uses an encoder: writes its embeddings, and scores it on downstream tasks beside a baseline."""

from tilefuse.utils.extras import train_extra

with train_extra():
    from tilefuse.evaluation.embedding import EmbeddingFile, embed
    from tilefuse.evaluation.encoding import calibrate, features
    from tilefuse.evaluation.report import evaluate
    from tilefuse.evaluation.saved_classifier import load_classifier
    from tilefuse.evaluation.scores import accuracy, few_label_accuracy

__all__ = [
    "EmbeddingFile",
    "accuracy",
    "calibrate",
    "embed",
    "evaluate",
    "features",
    "few_label_accuracy",
    "load_classifier",
]
