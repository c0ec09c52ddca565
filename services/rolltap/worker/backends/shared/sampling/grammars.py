"""Finds the tokens that a request's grammar allows next, with llguidance.

All backends use this in place of an engine's own grammar code, which is part of the sampler that they replace.
"""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from rolltap._wire.tensors import Array
from rolltap._wire.token_bytes import special_ids, token_bytes
from rolltap.serving.options.phases import PhaseTracker
from rolltap.v1.worker_pb2 import Grammar, ModelInfo

log = logging.getLogger(__name__)

_SPECIAL = b"\xff"  # llguidance matches a token with this prefix only by its id


class GrammarOptions(NamedTuple):
    grammar: Grammar
    end_token_ids: Collection[int]


@dataclass(frozen=True)
class TokenTable:
    """A model's vocabulary. It can be pickled until a grammar has used it."""

    token_bytes: Sequence[bytes]
    special_ids: frozenset[int]

    @classmethod
    def of(cls, tokenizer: Any, model: ModelInfo) -> "TokenTable":
        backend, size = tokenizer.backend_tokenizer, model.vocab_size
        return cls(token_bytes(backend, size), frozenset([*special_ids(backend, size).values(), *model.eos_token_ids]))

    @cached_property
    def compiled(self) -> LLTokenizer:
        return LLTokenizer(TokenizerWrapper(_Tokenizer(self)))


class _Tokenizer:
    """The attributes that llguidance reads. Its end token lies past the vocabulary, since each request has its own."""

    bos_token_id = None

    def __init__(self, table: TokenTable) -> None:
        marked = (_SPECIAL + data if at in table.special_ids else data for at, data in enumerate(table.token_bytes))
        self.tokens = [*marked, _SPECIAL + b"<end>"]
        self.eos_token_id = len(table.token_bytes)

    def __call__(self, text: bytes) -> list[int]:
        return []  # llguidance tokenizes only to force tokens, which the router's grammars switch off


class GrammarCursor:
    """One output's place in its grammar."""

    def __init__(self, options: GrammarOptions, table: TokenTable) -> None:
        self._options = options
        self._table = table
        self._tracker = PhaseTracker(options.grammar, table.token_bytes)
        self._matcher: LLMatcher | None = None
        self._seen = 0

    def allowed(self, output: Sequence[int]) -> Array | None:
        """Returns a little-endian bit for each token that may follow `output`, or None in a free phase.

        `output` may only grow from one call to the next. If llguidance fails, no token is allowed.
        """
        tracker, size = self._tracker, len(self._table.token_bytes)
        for token in output[self._seen :]:
            if tracker.feed(token):
                self._matcher = None
        unseen, self._seen = min(len(output) - self._seen, tracker.tokens), len(output)
        if not tracker.constrained:
            return None
        if self._matcher is None:
            self._matcher = LLMatcher(
                self._table.compiled, self._options.grammar.phases[tracker.index].lark, log_level=0
            )
        self._matcher.consume_tokens([*output[len(output) - unseen :]])
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)[: (size + 7) // 8].copy()
        if self._matcher.is_error():
            log.warning("a grammar failed: %s", self._matcher.get_error().partition("\n")[0])
            bits[:] = 0
        elif self._matcher.is_accepting():
            for token in self._options.end_token_ids:
                bits[token // 8] |= 1 << token % 8
        return bits
