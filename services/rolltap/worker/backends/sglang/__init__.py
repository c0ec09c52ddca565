"""Runs SGLang behind the worker.

The worker never imports SGLang, which takes over a process's logging, signals and children. It starts a launcher
process, the launcher starts SGLang's scheduler for each rank, and `inside` runs in those schedulers.
"""
