"""Tiny random models, saved as a user's checkpoint would be."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

VOCAB_SIZE = 320
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
EOS = 0

SMALL = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": EOS,
    # With the default of 0.02 the logits are nearly flat and barely depend on the context, which hides faults.
    "initializer_range": 0.25,
}


def tiny_tokenizer():
    """Byte-level BPE with a token for each of the model's ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = "The quick brown fox jumps over the lazy dog, while the user and the assistant count every token twice."
    tokenizer.train_from_iterator([text, text.upper()], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=SPECIAL_TOKENS[EOS])


def tiny_model(folder, model_type="llama", seed=0, **overrides):
    """Saves a model and its tokenizer in `folder`, and returns the folder's name."""
    torch.manual_seed(seed)
    config = AutoConfig.for_model(model_type, **{**SMALL, **overrides})
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def tiny_peft_model(model, seed=0, **settings):
    """A model with a random LoRA adapter, which by default changes every linear layer."""
    from peft import LoraConfig, get_peft_model

    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    torch.manual_seed(seed)
    plain = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear", "init_lora_weights": False}
    return get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", **plain | settings))


def tiny_adapter(folder, model, seed=0, **settings):
    """Saves a `tiny_peft_model`'s adapter in `folder`, and returns the folder's name."""
    tiny_peft_model(model, seed, **settings).save_pretrained(folder, save_embedding_layers=False)
    return str(folder)


def some_weights(folder, **tensors):
    """Saves a few tensors, for a stand-in that never runs them, and returns the folder's name."""
    Path(folder).mkdir(exist_ok=True)
    save_file(tensors or {"model.norm.weight": torch.ones(2)}, Path(folder, "model.safetensors"))
    return str(folder)


def spell(tokenizer, text):
    """Token ids for `text`. A "¦" in it forces a boundary between tokens."""
    return [token for piece in text.split("¦") for token in tokenizer.encode(piece, add_special_tokens=False)]
