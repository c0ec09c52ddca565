"""Scores stay right when the weights change under a stock server, or the scoring moves to another worker."""

import numpy as np
from google.protobuf.timestamp_pb2 import Timestamp

from rolltap._wire.chunks import ABORT, LENGTH, Chunk
from rolltap._wire.output_arrays import chosen_ids
from rolltap._wire.tensors import to_tensor
from rolltap.router.engines.base import Job
from rolltap.router.engines.http.scoring import score
from rolltap.router.request import Prompt, Request
from rolltap.v1.generation_pb2 import Outputs

JOB = Job(Request(scoring=True), Prompt(np.int32([4]), np.int32([5])), [], Timestamp())


class Server:
    """Answers each request on the next of `versions`, with the request's number as the logprob. None is an abort."""

    def __init__(self, *versions):
        self.answers = enumerate(versions)

    async def score(self, job, name):
        number, version = next(self.answers)
        return Chunk(0, {"logprobs": np.float32([-number])}, LENGTH, version) if version else Chunk(0, {}, ABORT)


async def test_a_request_during_which_the_weights_changed_is_repeated():
    for versions, number in ((["a"], 0), (["b", "b"], 1), (["b", "c", "c"], 2)):
        [chunk] = [chunk async for chunk in score(Server(*versions), JOB, "name", 8, "a")]
        assert (chunk.weight_version, chunk.arrays["logprobs"].tolist()) == (versions[-1], [-number])
    [chunk] = [chunk async for chunk in score(Server("b", None), JOB, "name", 8, "a")]
    assert (chunk.finish_reason, chunk.arrays) == (ABORT, {})


def test_the_rest_of_a_scoring_has_the_rest_of_its_chosen_rows():
    for ids, rest in (([[1, 2], [3, 4], [5, 6]], [[5, 6]]), ([1, 2, 3], [1, 2, 3])):
        request = Request(scoring=True, outputs=Outputs(chosen_token_ids=to_tensor(np.int32(ids))))
        assert chosen_ids(request.after(2, 0).outputs).tolist() == rest
