"""vLLM through its own offline API, with the arguments that `rolltap worker --backend vllm` gives it.

Run it in vLLM's venv, with the arguments MODEL THREADS. It prints {"ready": true}. For each input line
{"prompts": [[ids]], "n": N, "max_tokens": T, "k": K} it generates from an empty prefix cache, and prints
{"tokens": total}.
"""

import json
import os
import sys


def main(model, threads):
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # vLLM logs to stdout
    os.environ |= {"OMP_NUM_THREADS": threads, "VLLM_LOGGING_LEVEL": "ERROR"}

    from vllm import LLM, SamplingParams

    from rolltap.worker.backends.vllm.arguments import engine_arguments
    from rolltap.worker.config import WorkerConfig

    engine = LLM(**engine_arguments(WorkerConfig(model, backend="vllm")), max_logprobs=-1)
    print(json.dumps({"ready": True}), file=replies)
    for line in sys.stdin:
        job = json.loads(line)
        assert engine.reset_prefix_cache()
        sampling = SamplingParams(
            n=job["n"],
            max_tokens=job["max_tokens"],
            ignore_eos=True,
            logprobs=job["k"] or None,
            flat_logprobs=True,  # vLLM's cheapest form, without an object for each candidate
            detokenize=False,
        )
        results = engine.generate([{"prompt_token_ids": ids} for ids in job["prompts"]], sampling, use_tqdm=False)
        tokens = sum(len(output.token_ids) for result in results for output in result.outputs)
        print(json.dumps({"tokens": tokens}), file=replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
