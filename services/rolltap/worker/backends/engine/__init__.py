"""What the vLLM and SGLang backends have in common.

The engine schedules tokens and runs the model. rolltap's code inside the engine's process (`inside`) samples from each
pass's logits, copies out the captured rows, and sends both to the worker over a socket of its own. The worker keeps
every rollout, and gives the engine only runs to start and to stop.
"""
