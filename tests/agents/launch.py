"""Starts a framework's process."""

import subprocess
import sys

# The whole environment, so that no key, proxy or exporter of the developer's reaches an agent.
QUIET = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "HF_HUB_DISABLE_TELEMETRY": "1"}


def run_agents(router_url, program, urls, home):
    """Runs each agent of `program` that `urls` names, on its URL."""
    agents = [f"{name}={url}" for name, url in urls.items()]
    command = [sys.executable, "-m", "tests.agents", router_url.removeprefix("http://"), program, *agents]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, env={**QUIET, "HOME": str(home)})
