"""A prompt's logprobs are from the weights that began its rollout, or the request fails."""

import asyncio

import numpy as np
import pytest

from rolltap._wire.chunks import ABORT, LENGTH, Chunk
from rolltap._wire.errors import RolltapError, error
from rolltap.router.fronts.http.batches import gather
from rolltap.router.fronts.http.prompt_scores import PromptScores, Wanted, scoring_request
from rolltap.router.generation.generator import Generator
from rolltap.router.request import Request
from rolltap.v1.generation_pb2 import Outputs
from rolltap.v1.worker_pb2 import ModelInfo

PROMPT = np.int32([4, 5, 6])


class Scripted(Generator):
    """Each scoring call takes the next script: the versions that score its two tokens, or a failure."""

    def __init__(self, *scripts):
        self.model, self.scripts, self.pins = ModelInfo(vocab_size=9, context_length=9), list(scripts), []

    async def generate(self, request, prompts):
        self.pins.append(request.weight_pin and request.weight_pin.stamp)
        if isinstance(script := self.scripts.pop(0), RolltapError):
            raise script
        for at, version in enumerate(script):
            arrays = {"token_ids": PROMPT[at + 1 : at + 2], "logprobs": np.float32([-int(version or 0)])}
            ending = ABORT if not version else LENGTH * at
            yield [Chunk(0, arrays | ({} if at else {"prompt_token_ids": PROMPT[:1]}), ending, version)]


def logprobs_beside(generator, *versions):
    """The prompt's logprobs for each rollout, where the rollouts begin on `versions`."""

    async def sampled():
        yield [Chunk(index, {"token_ids": np.int32([7])}, LENGTH, version) for index, version in enumerate(versions)]

    request = Request(n=len(versions))
    scores = PromptScores(generator, request)
    scores.add(Wanted(PROMPT, "prompt", 0, Outputs()), scoring_request(request, Outputs()))
    asyncio.run(gather(scores.beside(sampled())))
    return [scores.of(index).arrays["logprobs"].tolist() for index in range(len(versions))]


def test_a_prompt_is_scored_again_for_a_rollout_that_began_after_an_update():
    generator = Scripted(["1", "1"], ["2", "2"])
    assert logprobs_beside(generator, "1", "2", "2") == [[-1, -1], [-2, -2], [-2, -2]]
    assert generator.pins == [None, "2"]


def test_scores_that_span_an_update_are_made_again():
    assert logprobs_beside(Scripted(["1", "2"], ["2", "2"]), "2") == [[-2, -2]]


@pytest.mark.parametrize("scripts", [[["1", "1"], error("OTHER_WEIGHTS", "gone")], [["1", ""]], [["1", "2"]] * 3])
def test_the_caller_is_told_to_ask_again_if_no_whole_scores_can_be_had(scripts):
    with pytest.raises(RolltapError) as caught:
        logprobs_beside(Scripted(*scripts), "2")
    assert (caught.value.reason, caught.value.retry_after) == ("ROLLOUT_ABORTED", 1)
