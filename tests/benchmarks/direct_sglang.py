"""SGLang through its own offline API, with the arguments that `rolltap worker --backend sglang` gives it.

Run it in SGLang's venv, with the arguments MODEL THREADS. It prints {"ready": true}. For each input line
{"prompts": [[ids]], "n": N, "max_tokens": T, "k": K} it generates from an empty prefix cache, and then prints
{"tokens": total}.
"""

import json
import os
import sys
import time

# The worker limits the cache on a CPU by other means. SGLang alone would take most of the machine's memory.
_CACHE_TOKENS = 32_768


def main(model, threads):
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # SGLang's processes may print
    os.environ["OMP_NUM_THREADS"] = threads

    from sglang.srt.entrypoints.engine import Engine

    from rolltap.worker.backends.sglang.arguments import server_arguments
    from rolltap.worker.config import WorkerConfig

    options = {"max_total_tokens": _CACHE_TOKENS, "enable_return_routed_experts": False}
    with Engine(server_args=server_arguments(WorkerConfig(model, backend="sglang", backend_options=options))) as engine:
        print(json.dumps({"ready": True}), file=replies)
        for line in sys.stdin:
            job = json.loads(line)
            while not engine.flush_cache().success:  # the last job's final pass may still be in the scheduler
                time.sleep(0.005)
            outputs = engine.generate(
                input_ids=job["prompts"],
                sampling_params={"n": job["n"], "max_new_tokens": job["max_tokens"], "ignore_eos": True},
                return_logprob=True,
                top_logprobs_num=job["k"],
            )
            tokens = sum(len(output["meta_info"]["output_token_logprobs"]) for output in outputs)
            print(json.dumps({"tokens": tokens}), file=replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
