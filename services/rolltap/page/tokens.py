"""The page's text: its tokens, who sampled them, and their candidates."""

import codecs
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rolltap._wire.tensors import Array
from rolltap.client import NotFoundError, RequestRecord
from rolltap.client._ranges import overlap
from rolltap.page.source import Source

MAX_CANDIDATES = 8
MAX_TURNS = 256

# A request and the turns before it, latest first, each with the positions that it sampled.
Turns = list[tuple[RequestRecord, range]]


def text(source: Source, path: Turns, token_bytes: Sequence[bytes] | None) -> dict[str, Any]:
    window, ids = source.window, path[0][0].all_token_ids
    tokens: dict[int, dict[str, Any]] = {position: {"id": int(ids[position])} for position in window}
    turns = []
    for turn, span in reversed(path):
        first = len(turn.prompt_token_ids)
        turns.append({"turn": turn.turn, "requestId": turn.request_id, "start": span.start, "end": span.stop})
        for position in (shown := overlap(span, window)):
            tokens[position]["turn"] = len(turns) - 1
            if turn.logprobs is not None:
                tokens[position]["logprob"] = float(turn.logprobs[position - first])
        for version, start, end in turn.weight_versions:
            for position in overlap(range(first + start, first + end), shown):
                tokens[position]["version"] = version
        for position, best in _candidates(source, turn, shown).items():
            tokens[position]["candidates"] = best
        if turn.logprobs is None and span:
            source.note("The record has no logprobs, so its output is not shaded by them.")

    named = {token["id"] for token in tokens.values()}
    candidates = {each for token in tokens.values() for each, _ in token.get("candidates", ())}
    known = _spellings(path[0][0], token_bytes)
    spellings = {each: data.decode(errors="backslashreplace") for each in named | candidates if (data := known(each))}
    if token_bytes is not None and len(spellings) < len(named | candidates):
        source.note("The tokenizer lacks some of these tokens, which are shown as ids. Is it the model's own?")
    elif token_bytes is None and not path[0][0].token_bytes:
        source.note("Tokens are shown as ids, since the record has no text. Give the model's tokenizer with --model.")
    elif token_bytes is None and candidates - spellings.keys():
        source.note("Candidates that are not in the text are shown as ids. Give the model's tokenizer with --model.")
    for position, piece in _pieces(ids, window, known).items():
        tokens[position]["text"] = piece
    return {"tokens": list(tokens.values()), "turns": turns, "spellings": spellings}


def turns_up_to(source: Source, record: RequestRecord) -> Turns:
    ids = record.all_token_ids
    path = [(record, range(len(record.prompt_token_ids), len(ids)))]
    while record.parent_request_id and (limit := len(record.prompt_token_ids)) > source.window.start:
        if len(path) == MAX_TURNS:
            source.note(f"Only the last {MAX_TURNS} turns are marked. Earlier ones look like prompt.")
            break
        try:
            record = source.store.request(record.parent_request_id)
        except NotFoundError:
            lost = record.parent_request_id
            source.note(f"The earlier turn {lost} has no record, so tokens up to it look like prompt.")
            break
        # A turn's logprobs apply only as far as this request has the same tokens at the same positions.
        own, first = record.all_token_ids[:limit], len(record.prompt_token_ids)
        differing = np.flatnonzero(own != ids[: len(own)])
        same = int(differing[0]) if len(differing) else len(own)
        if same < first + len(record.token_ids):
            source.note(f"Turn {record.turn} had other tokens from position {same} on, and is shaded only up to there.")
        path.append((record, range(first, max(first, same))))
    return path


def _candidates(source: Source, record: RequestRecord, window: range) -> dict[int, list[tuple[int, float]]]:
    def best(array: Array) -> Array:
        if array.shape[1] > MAX_CANDIDATES:
            source.note(f"Of each token's {array.shape[1]} candidates, the best {MAX_CANDIDATES} are shown.")
        return array[:, :MAX_CANDIDATES]

    def by_position(hook: str) -> dict[int, list[Any]]:
        pieces = source.rows(record, hook, None, best, window).pieces if (hook, None) in record.series else []
        return {position: row for part, array in pieces for position, row in zip(part, array.tolist(), strict=True)}

    ids, logprobs = by_position("top_token_ids"), by_position("top_logprobs")
    return {
        position: [pair for pair in zip(ids[position], logprobs[position], strict=False) if pair[0] >= 0]
        for position in ids.keys() & logprobs.keys()
    }


def _spellings(record: RequestRecord, token_bytes: Sequence[bytes] | None) -> Callable[[int], bytes]:
    """Gives a token id's bytes, from the record or else from the tokenizer. They are empty if neither has them."""
    own, table = dict(zip(record.all_token_ids.tolist(), record.token_bytes, strict=False)), token_bytes or ()
    return lambda token_id: own.get(token_id) or (table[token_id] if 0 <= token_id < len(table) else b"")


def _pieces(ids: Array, window: range, spell: Callable[[int], bytes]) -> dict[int, str]:
    """The text that each token completes. A character that is split over tokens goes to the last of them."""
    decoder, pieces = codecs.getincrementaldecoder("utf-8")("backslashreplace"), {}
    # A character has up to 4 bytes, so one may have begun 3 tokens before the window.
    for position in range(max(0, window.start - 3), window.stop):
        data = spell(int(ids[position]))
        piece = decoder.decode(data, final=position == window.stop - 1)
        if data and position in window:
            pieces[position] = piece
    return pieces
