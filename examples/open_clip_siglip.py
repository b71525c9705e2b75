"""Trains a small open_clip model to name handwritten digits, with SigLIP's loss. It needs scikit-learn."""

import open_clip
import torch
from sklearn.datasets import load_digits

from tilefuse.nn import SigLipLoss  # was: from open_clip.loss import SigLipLoss

torch.manual_seed(0)
digits = load_digits()
images = torch.tensor(digits.images[:10, None] / 16, dtype=torch.float32).expand(-1, 3, -1, -1)
texts = open_clip.tokenize([f"the digit {x}" for x in digits.target[:10]], context_length=6)

vision = {"image_size": 8, "patch_size": 4, "width": 32, "head_width": 16, "layers": 1}
text = {"context_length": 6, "width": 32, "heads": 2, "layers": 1}
model = open_clip.CLIP(32, vision, text, init_logit_scale=2.3, init_logit_bias=-2.2, output_dict=True)
criterion = SigLipLoss()
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)

losses = []
for _ in range(20):
    loss = criterion(**model(images, texts))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f}.")
