"""Converts a finished request's chunks to a stored exchange, and a stored turn back to chunks."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rolltap._wire.chunks import Chunk, Delta, join_arrays, split_arrays, weight_spans
from rolltap._wire.output_arrays import PASS_ARRAYS
from rolltap._wire.stamps import span_fields, span_stamp
from rolltap.router.chat.deltas import reply_message
from rolltap.router.chat.families.base import Parser
from rolltap.router.chat.prefill import ContinuationParser
from rolltap.router.sessions.matching import History
from rolltap.router.sessions.part_codec import encode_part, load_part, prompt_part
from rolltap.router.sessions.tree import Tree, TurnNode, sequence
from rolltap.router.store.base import Store
from rolltap.v1.chat_pb2 import Message
from rolltap.v1.session_store_pb2 import StoredExchange, StoredText


def add_turns(
    exchange: StoredExchange,
    choices: Sequence[tuple[Sequence[Chunk], Parser]],
    history: History,
    new_messages: Sequence[Message],
) -> dict[str, bytes]:
    """Adds a turn to `exchange` for each choice, given as its chunks and its parser. Returns the parts to store."""
    parts: dict[str, bytes] = {}
    for chunks, parser in choices:
        # Shared chunks hold only the prompt's rows, which the first choice stores.
        own = [chunk for chunk in chunks if chunk.sharers == 1] if parts else chunks
        arrays = join_arrays(own) if len(own) > 1 else dict(own[0].arrays)
        token_ids, _ = arrays.pop("token_ids"), arrays.pop("prompt_token_ids", None)
        reply = reply_message(chunks)
        turn = exchange.turns.add(
            request_id=chunks[0].request_id,
            token_ids=token_ids.tobytes(),
            finish_reason=chunks[-1].finish_reason,
            weight_versions=[span_fields(span) for span in weight_spans(chunks)],
            cached_tokens=chunks[-1].cached_tokens,
            open_marker=parser.open_marker,
        )
        history.stamp(turn, reply, parser.prefilled_content if isinstance(parser, ContinuationParser) else "")

        prompt_rows = {}  # the same for every choice, so stored once
        for name in PASS_ARRAYS & arrays.keys():
            prompt_rows[name], arrays[name] = np.split(arrays[name], [len(arrays[name]) - len(token_ids) + 1])
        if not parts:
            parts[prompt_part(turn.request_id)] = encode_part(prompt_rows, StoredText(messages=new_messages))
        text = StoredText(messages=[reply], text="".join(chunk.text for chunk in chunks))
        parts[turn.request_id] = encode_part(arrays, text)
    return parts


async def stored_chunks(store: Store, tree: Tree, turn: TurnNode, index: int) -> list[Chunk]:
    """Rebuilds a stored turn's reply as the chunks of choice `index`, to answer a repeated call."""
    exchange = turn.exchange
    prompt_rows, _ = await load_part(store, tree.id, prompt_part(exchange.first_request_id))
    arrays, text = await load_part(store, tree.id, turn.stored.request_id)
    arrays |= {name: np.concatenate([rows, arrays[name]]) for name, rows in prompt_rows.items()}
    arrays |= {"token_ids": turn.token_ids, "prompt_token_ids": sequence(exchange.parent, exchange.token_ids)}
    chunks = []
    for span in turn.stored.weight_versions:
        own, arrays = split_arrays(arrays, span.end - span.start)
        chunks.append(Chunk(index, own, weight_version=span_stamp(span), cached_tokens=turn.stored.cached_tokens))
    [reply] = text.messages
    delta = Delta(reply.reasoning_content, reply.content, list(reply.tool_calls))
    chunks[0].request_id, chunks[0].captured = turn.stored.request_id, exchange.stored.HasField("capture")
    return [*chunks[:-1], replace(chunks[-1], finish_reason=turn.stored.finish_reason, text=text.text, delta=delta)]
