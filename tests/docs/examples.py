"""Which of the manual's code blocks are run."""

from tests.docs.pages import blocks

# Languages whose blocks test_examples.py leaves alone, and why.
OTHER_LANGUAGES = {
    "text": "output and diagrams",
    "sql": "tests/telemetry/sql/test_views.py runs them",
    "go": "an excerpt; `make test-clients` runs the whole example",
    "ts": "an excerpt; `make test-clients` runs the whole example",
    "yaml": "the chart's values; `make test-deploy` installs the chart",
}

# Python and shell blocks that cannot run: the reason, then each block's page and some of its text.
CANNOT_RUN = {
    "it installs packages or runs tests, as .ci/run does": [
        ("README", "make test"),
        ("start/quickstart", "pip install"),
        ("operate/kubernetes", "make test-deploy"),
        ("development", "pytest"),
        ("reference/grpc", "npm ci"),
    ],
    "it takes minutes, and idle cores": [
        ("reference/benchmarks", "make bench"),
        ("reference/benchmarks", "-m tests.benchmarks"),
    ],
    "it needs a Go module proxy": [("reference/grpc", "go mod tidy")],
    "it needs Docker or Kubernetes": [("operate/kubernetes", "docker "), ("operate/kubernetes", "helm install")],
    "it needs another engine": [
        ("operate/engines/backends", "--backend vllm"),
        ("operate/engines/sglang", "sglang.launch_server"),
        ("operate/engines/vllm", "vllm serve"),
    ],
    "it needs a second model; tests/end_to_end/test_several_models.py runs its Python": [
        ("guides/several-models", "teacher"),
    ],
    "it needs a trainer; `make test-trainers` runs the trainers": [
        ("guides/trl", "trl"),
        ("guides/verifiers", "verifiers"),
        ("guides/verl", "verl"),
    ],
    "it needs Claude Code": [("guides/record-agents", "claude -p")],
    "it needs a server of the reader's": [
        ("operate/storage/clickhouse", "clickhouse.internal"),
        ("operate/monitoring", "--otlp-endpoint"),
        ("guides/miles", "router.example"),
        ("operate/run", "router.example"),
        ("operate/security", "rolltap.internal"),
        ("operate/storage", "redis://"),
    ],
}


def runnable(page):
    marks = [mark for listed in CANNOT_RUN.values() for name, mark in listed if name == page]
    code = [block for block in blocks(page) if block.language not in OTHER_LANGUAGES]
    return [block for block in code if not any(mark in block.text for mark in marks)]
