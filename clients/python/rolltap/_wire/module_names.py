"""A tensor's name without the parts that torch's wrappers add to it."""

import re

# Those of DistributedDataParallel, torch.compile, FSDP and activation checkpointing, at any depth.
_WRAPPERS = re.compile(r"(?<![^.])(?:module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)
