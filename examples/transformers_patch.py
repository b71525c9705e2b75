"""Pretrains a small ViT-MAE on handwritten digits under transformers' Trainer. It needs `tilefuse[train]`."""

import tempfile

import torch
import transformers
from sklearn.datasets import load_digits

from tilefuse.integrations.transformers import patch

digits = [{"pixel_values": torch.tensor(x[None] / 16, dtype=torch.float32)} for x in load_digits().images]
sizes = {"hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 96}
decoder = {f"decoder_{name}": size for name, size in sizes.items()}
config = transformers.ViTMAEConfig(image_size=8, patch_size=2, num_channels=1, **sizes, **decoder)

transformers.set_seed(0)
model = transformers.ViTMAEForPreTraining(config)
patch(model)  # the one new line

with tempfile.TemporaryDirectory() as folder:
    arguments = transformers.TrainingArguments(
        folder, max_steps=30, learning_rate=3e-3, logging_steps=5, save_strategy="no", report_to="none"
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=digits)
    trainer.train()
