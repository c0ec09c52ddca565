"""Stateless random numbers. Each is a hash of the prompt's seed, the sample's index, the position and a counter."""

import hashlib
import struct

import torch
from torch import Tensor

# SplitMix64's constants, as int64. Its arithmetic wraps around.
_GAMMA = 0x9E3779B97F4A7C15 - (1 << 64)
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - (1 << 64), 0x94D049BB133111EB - (1 << 64))


def noise_stream(seed: int, sample_index: int) -> int:
    """Returns the int64 that identifies one rollout's random stream."""
    digest = hashlib.blake2b(struct.pack("<qI", seed, sample_index), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def gumbel(streams: Tensor, positions: Tensor, count: int) -> Tensor:
    """Finite Gumbel noise, float32 [R, count], for int64 `streams` and `positions` of shape [R, 1]."""
    indexes = torch.arange(1, count + 1, device=streams.device)
    bits = _mix(_mix(streams + positions * _GAMMA) + indexes * _GAMMA)
    # A float32 uniform would cut off the tail that lets an unlikely token win.
    uniform = (_shift(bits, 12).double() + 0.5) * 2.0**-52
    return uniform.log_().neg_().log_().neg_().float()


def _mix(bits: Tensor) -> Tensor:
    bits = (bits ^ _shift(bits, 30)) * _MULTIPLIERS[0]
    bits = (bits ^ _shift(bits, 27)) * _MULTIPLIERS[1]
    return bits ^ _shift(bits, 31)


def _shift(bits: Tensor, by: int) -> Tensor:
    """An unsigned right shift."""
    return (bits >> by) & ((1 << (64 - by)) - 1)
