"""Checks that the telemetry service has exactly one record of each rollout whose last chunk reached its caller."""

import zlib
from collections import defaultdict

# A prompt's seed is random, so the records that agree in `asked` are tries of one rollout.
_QUERY = """
SELECT request_id, finish_reason, CRC32(toString(token_ids)) AS tokens,
       toString((arraySlice(token_ids, 1, prompt_length), sampling, sample_index, session_id)) AS asked
FROM requests FINAL WHERE request_id > {after:String} ORDER BY request_id LIMIT 5000
"""
_ABOUT = """
SELECT request_id, toString(request_time), finish_reason, session_id, prompt_length, length(token_ids),
       request_id IN (SELECT request_id FROM deletions) AS deleted
FROM requests FINAL WHERE request_id IN {ids:Array(String)}
"""


def digest(answer):
    """What the rollout's record must have."""
    return answer.finish_reason, zlib.crc32(str(answer.all_token_ids.tolist()).replace(" ", "").encode())


def check_records(ledger, store):
    stored, after = {}, ""
    while page := store.sql(_QUERY, {"after": after}).rows:
        for request_id, finish_reason, tokens, asked in page:
            ledger.expect(request_id not in stored, f"rollout {request_id} has two records")
            stored[after := request_id] = (finish_reason, tokens), hash(asked)
    tries = defaultdict(list)
    for request_id, (_, asked) in stored.items():
        tries[asked].append(request_id)
    for request_id, expected in ledger.received.items():
        if ledger.expect(request_id in stored, f"rollout {request_id} has no record"):
            found, asked = stored[request_id]
            ledger.expect(found == expected, f"rollout {request_id} has a record of other tokens")
            if len(tries[asked]) > 1:
                about = store.sql(_ABOUT, {"ids": tries[asked]}).rows
                ledger.faults.append(f"rollout {request_id} has records of several tries: {about}")
    ledger.counts["records of received rollouts"] = len(ledger.received)
