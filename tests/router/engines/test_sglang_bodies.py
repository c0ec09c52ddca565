"""BodyArrays must read what a JSON parser and a base64 decoder would, and refuse what they would."""

import base64
import json

import numpy as np
import orjson
import pytest

from rolltap.router.engines.sglang.body_arrays import BodyArrays

DATA = bytes(range(256))
TEXT = base64.b64encode(DATA).decode()
ROWS = [[-0.5, 7, None], [-3.4028234663852886e38, 0, None], [0, 2**31 - 1, None]]


@pytest.mark.parametrize(
    "dump",
    [orjson.dumps, lambda value: json.dumps(value).encode(), lambda value: orjson.dumps(value).replace(b"/", b"\\/")],
)
def test_any_spelling_of_a_body_gives_its_values_and_no_text_passes_for_a_key(dump):
    meta = {"a_b64": TEXT, "a_b64_dtype": "int8", "routed_experts": "", "output_token_logprobs": ROWS, "id": "AAAA"}
    lookalike = orjson.dumps(meta).decode() + '"a_b64":'
    arrays = BodyArrays()
    for reply in arrays.parse(dump([{"text": lookalike, "meta_info": meta}] * 2)):
        read = reply["meta_info"]
        assert (reply["text"], read["a_b64_dtype"], read["id"]) == (lookalike, "int8", "AAAA")
        assert (arrays.decoded(read["a_b64"]), arrays.decoded(read["routed_experts"])) == (DATA, b"")
        if columns := arrays.entries(read["output_token_logprobs"]):
            assert (columns.logprobs.dtype, columns.token_ids.dtype) == (np.float32, np.int32)
            assert [[*pair, None] for pair in zip(*(each.tolist() for each in columns), strict=True)] == ROWS
        else:
            assert read["output_token_logprobs"] == ROWS


def test_the_usual_spelling_never_reaches_the_parser():
    read = BodyArrays().parse(orjson.dumps({"output_token_logprobs": ROWS, "a_b64": TEXT, "indexer_topk": TEXT}))
    assert [len(value) < 32 and isinstance(value, str) for value in read.values()] == [True] * 3


@pytest.mark.parametrize("text", ["AAA", "AA!A", "AA A", 'AAAA"', "AAAé", "A===", TEXT + "="])
def test_bad_base64_is_refused(text):
    arrays = BodyArrays()
    read = arrays.parse(orjson.dumps({"a_b64": text}))
    with pytest.raises(ValueError, match=r"(?i)base64|padding|ascii"):
        arrays.decoded(read["a_b64"])


@pytest.mark.parametrize(
    "rows",
    [
        [],
        [[None, 1, None]],
        [[-1.0, 1.5, None]],
        [[-1.0, 2**31, None]],
        [[-1.0, 1, "a"], [-1.0, 1, None]],
        [[-1.0, None], [1, -1.0, 1, None]],
        [[-1.0, 1, None, -1.0, 1, None]],
        [[-1.0, 1, 2], [-1.0, 1, None]],
        [[[-1.0, 1, None], [-1.0, 1, None]]],
        [[-1.0, 1, [-1.0, None], [None]], [-1.0, 1, None]],
    ],
)
def test_other_entries_are_left_as_they_are(rows):
    body = {"output_token_logprobs": rows, "next": [[0.0, 1, None]]}
    assert BodyArrays().parse(orjson.dumps(body)) == body


@pytest.mark.parametrize("end", range(1, 60, 4))
def test_a_body_that_broke_off_is_refused(end):
    with pytest.raises(orjson.JSONDecodeError):
        BodyArrays().parse(b'{"output_token_logprobs":[[-1,1,null]],"a_b64":"AAAAAAAAAAAA"}'[:end])
