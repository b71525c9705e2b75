"""Teaches MiniLM to match Python's functions with their descriptions. It needs `tilefuse[data]`."""

import builtins
import math
import operator
import tempfile

import sentence_transformers as st
from datasets import Dataset

# was: from sentence_transformers.sentence_transformer.losses import ...
from tilefuse.integrations.sentence_transformers import CachedMultipleNegativesRankingLoss

functions = {
    name: x for module in (builtins, math, operator) for name, x in vars(module).items() if name.isalpha()
}
descriptions = {name: x.__doc__[:60] for name, x in functions.items() if callable(x) and x.__doc__}
pairs = Dataset.from_dict({"anchor": list(descriptions), "positive": list(descriptions.values())})

model = st.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
loss = CachedMultipleNegativesRankingLoss(model, mini_batch_size=32)
with tempfile.TemporaryDirectory() as folder:
    arguments = st.SentenceTransformerTrainingArguments(
        folder,
        max_steps=3,
        per_device_train_batch_size=len(pairs),
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer = st.SentenceTransformerTrainer(model, arguments, pairs, loss=loss)
    trainer.train()
