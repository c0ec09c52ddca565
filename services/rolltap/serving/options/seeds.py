"""The seed that an engine samples a prompt with."""

import hashlib

from rolltap._wire.tensors import Array


def prompt_seed(seed: int, token_ids: Array, resumed_tokens: int) -> int:
    """Derives 63 bits from the caller's seed and the prompt's tokens, so that different prompts draw independently.

    The last `resumed_tokens` of `token_ids` are an earlier attempt's output. They are left out, so that a rollout keeps
    its seed when it moves to another worker.
    """
    digest = hashlib.blake2b(seed.to_bytes(8, "little", signed=True), digest_size=8)
    digest.update(token_ids[: len(token_ids) - resumed_tokens].astype("<i4").tobytes())
    return int.from_bytes(digest.digest()) >> 1
