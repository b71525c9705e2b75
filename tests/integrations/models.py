"""Small untrained models of other libraries, and their inputs."""

import string

import torch
import transformers

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
NAMES = ["ViTMAEForPreTraining", "CLIPModel", "SiglipModel"]


def text_encoder(folder):
    """A SentenceTransformer whose tokens are letters."""
    from sentence_transformers import SentenceTransformer

    torch.manual_seed(0)
    letters = [prefix + x for prefix in ("", "##") for x in string.ascii_lowercase]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
    transformers.BertTokenizer(vocab={x: index for index, x in enumerate(tokens)}).save_pretrained(folder)
    transformers.BertModel(transformers.BertConfig(vocab_size=len(tokens), **SIZES)).save_pretrained(folder)
    return SentenceTransformer(str(folder), device="cpu")


def model_named(name, **options):
    torch.manual_seed(0)
    vision = {"image_size": 8, "patch_size": 2, **SIZES}
    if name == "ViTMAEForPreTraining":
        config = transformers.ViTMAEConfig(
            **vision, **{f"decoder_{x}": y for x, y in SIZES.items()}, **options
        )
    else:
        text = {"vocab_size": 20, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1, **SIZES}
        config = getattr(transformers, name.replace("Model", "Config"))(
            text_config=text, vision_config=vision
        )
    return getattr(transformers, name)(config)


def batch_for(name, size, seed=0):
    generator = torch.Generator().manual_seed(seed)
    inputs = {"pixel_values": torch.randn(size, 3, 8, 8, generator=generator)}
    if name != "ViTMAEForPreTraining":
        inputs |= {"input_ids": torch.randint(20, (size, 5), generator=generator), "return_loss": True}
    return inputs


def gradients(model):
    return {name: x.grad for name, x in model.named_parameters()}
