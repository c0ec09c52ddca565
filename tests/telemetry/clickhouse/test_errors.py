import subprocess
import sys

# In a process of its own, since the embedded engine takes one folder for each process.
FAILING_STATEMENT = """
import asyncio, logging, sys
from pathlib import Path
from rolltap.client import UnavailableError
from rolltap.telemetry.clickhouse.embedded import open_embedded

logging.basicConfig()
with open_embedded(Path(sys.argv[1], "telemetry")) as store:
    try:
        asyncio.run(store.look("SELECT toInt32('a walrus')"))
    except UnavailableError as failure:
        print(failure)
"""


def test_a_failure_is_logged_and_reported_without_the_value_that_clickhouse_quotes(tmp_path):
    result = subprocess.run([sys.executable, "-c", FAILING_STATEMENT, tmp_path], capture_output=True, text=True)
    for text in (result.stdout, result.stderr):
        assert "ClickHouse failed: code 6 CANNOT_PARSE_TEXT" in text
        assert "walrus" not in text
