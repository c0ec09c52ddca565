"""Runs one framework's agents under the guard: `python -m tests.agents ROUTER PROGRAM AGENT=URL...`.

The last line that it prints has each agent's answer, or its traceback, as JSON.
"""

import json
import sys
import traceback
from importlib import import_module

from tests.agents.guard import allow_only

router, program, *agents = sys.argv[1:]
host, port = router.split(":")
allow_only(host, int(port))

module, answers = import_module(f"tests.agents.programs.{program}"), {}
for name, url in (agent.split("=") for agent in agents):
    try:
        answers[name] = repr(getattr(module, name)(url))
    except Exception:
        answers[name] = traceback.format_exc()
print(f"\n{json.dumps(answers)}")
