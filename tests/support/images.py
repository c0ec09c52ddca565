"""Tiny multimodal models, each with a prompt that holds an image."""

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.models import SMALL

IMAGE = 300
IDS = torch.tensor([[11, 12, *[IMAGE] * 4, 13, 14]])
VISION = {
    **{"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2},
    **{"image_size": 8, "patch_size": 4},
}


def with_image(family, attention):
    """A model and its inputs. Gemma 3's image tokens see each other, and so does all of PaliGemma's prompt."""
    torch.manual_seed(0)
    own = {"mm_tokens_per_image": 4} if family == "gemma3" else {"projection_dim": 32, "hidden_size": 32}
    text = {**SMALL, "head_dim": 8}
    config = AutoConfig.for_model(family, text_config=text, vision_config={**VISION}, image_token_index=IMAGE, **own)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation=attention).eval().requires_grad_(False)
    types = (IDS == IMAGE).long() if family == "gemma3" else torch.zeros_like(IDS)
    inputs = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS), "token_type_ids": types}
    return model, {**inputs, "pixel_values": torch.randn(1, 3, 8, 8)}
