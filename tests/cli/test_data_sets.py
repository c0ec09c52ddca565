"""Prompts as data sets publish them: Parquet and gzip."""

import datetime
import decimal
import gzip
import io
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from rolltap.cli import extras
from rolltap.cli.commands.generate.prompts import compression, decoding, parquet
from rolltap.cli.commands.generate.prompts.entry import UnreadableError
from rolltap.cli.commands.generate.prompts.file import PromptFile
from rolltap.cli.main import app
from tests.cli.test_prompt_files import CHAT, PROMPTS, TABLE, read

# The columns of verl's data sets.
VERL = [
    {
        "data_source": "sums",
        "prompt": [{"role": "system", "content": "Add."}, {"role": "user", "content": f"{number} + 1?"}],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": str(number + 1)},
        "extra_info": {"split": "train", "index": number, "hint": None},
    }
    for number in range(70)
]


def saved(table, **options):
    table = pa.Table.from_pylist(table) if isinstance(table, list) else pa.table(table)
    pq.write_table(table, file := io.BytesIO(), **options)
    return file.getvalue()


def dry_run(path, data, *flags):
    path.write_bytes(data)
    result = CliRunner().invoke(app, ["generate", "--file", str(path), "--dry-run", *flags], catch_exceptions=False)
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.parametrize(("name", "codec"), [("a.parquet", "snappy"), ("a.parquet.gz", "gzip"), ("a.bin", "zstd")])
def test_verls_rows_are_chats_that_keep_their_other_columns(tmp_path, name, codec):
    records = dry_run(tmp_path / name, saved(VERL, compression=codec, row_group_size=50))
    assert [{"prompt": each["prompt"], **each["fields"]} for each in records] == VERL
    assert [each["line"] for each in records] == list(range(1, 71))


@pytest.mark.parametrize(
    ("table", "given", "expected"),
    [
        ({"question": ["a"], "answer": ["b"]}, {}, "a"),
        ({"prompt": ["a"], "other": ["b"]}, {"column": "other"}, "b"),
        ({"input_ids": pa.array([[1, 2]], pa.list_(pa.int32()))}, {}, [1, 2]),
        ({"prompt": [json.dumps(CHAT)]}, {}, CHAT),
        ({"prompt": ["é".encode()]}, {}, "é"),
        ({"prompt": pa.array(["a"]).dictionary_encode()}, {}, "a"),
        ({"prompt": pa.array([[[*CHAT[0].items()]]], pa.list_(pa.map_(pa.string(), pa.string())))}, {}, CHAT),
        ({"instruction": ["a"], "input": pa.array([None], pa.string())}, {}, "a"),
        ({"conversations": [[{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yo"}]]}, {}, CHAT),
    ],
)
def test_other_columns_of_prompts(table, given, expected):
    assert [entry.prompt for entry in read(saved(table), **given)] == [expected]


def test_one_rows_keys_do_not_leak_into_anothers_chat_or_tools():
    def tool(argument):
        parameters = {"properties": {argument: {"type": "string"}}}
        return {"type": "function", "function": {"name": "f", "parameters": parameters}}

    rows = [{"prompt": CHAT, "tools": [tool("city")]}, {"prompt": [CHAT[0] | {"name": "Ann"}], "tools": [tool("day")]}]
    assert [{"prompt": entry.prompt, **entry.fields} for entry in read(saved(rows))] == rows


def test_values_that_json_lacks_become_text_and_bytes_are_left_out():
    row = {"prompt": "a", "day": datetime.date(2025, 1, 2), "price": decimal.Decimal("1.50")}
    [entry] = read(saved([row | {"images": [{"bytes": b"\x89PNG", "path": "x"}]}]), notes=(notes := []))
    assert entry.fields == {"day": "2025-01-02", "price": "1.50"}
    assert ["'images' holds bytes" in note for note in notes] == [True]


def test_a_large_row_group_is_never_in_memory_whole():
    text = random.Random(0).randbytes(1 << 13).hex()
    data = saved({"prompt": [f"{number}{text}" for number in range(2048)]}, compression="none", write_batch_size=16)
    before = pa.total_allocated_bytes()
    entries = PromptFile(io.BytesIO(data), "", print, format=None, column=None, encoding=None)
    used = [pa.total_allocated_bytes() - before for _ in entries]
    assert (len(used), pq.read_metadata(io.BytesIO(data)).num_row_groups) == (2048, 1)
    assert max(used) < len(data) / 3


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("a.csv.gz", TABLE, "utf-16"),
        ("a.csv", TABLE, "cp1252"),
        ("a.JSONL.GZ", "\n".join(map(json.dumps, PROMPTS)), "utf-8"),
        ("a.gz", json.dumps([{"prompt": each} for each in PROMPTS]), "utf-8"),
    ],
)
def test_gzip_holds_any_text_format(tmp_path, name, text, encoding):
    data = text.encode(encoding)
    joined = gzip.compress(data[:9]) + gzip.compress(data[9:])  # as `cat a.gz b.gz` makes
    assert [each["prompt"] for each in dry_run(tmp_path / name, joined)] == PROMPTS


@pytest.mark.parametrize(
    ("data", "given", "problem"),
    [
        (gzip.compress(b"a\n" * 100)[:-9], {}, "gzip data is damaged or cut short"),
        (gzip.compress(b"a\n")[:-8] + bytes(8), {}, "CRC check failed"),
        (gzip.compress(b"a\n" * 50_001), {}, "the most for gzip"),
        (gzip.compress("é\n".encode("cp1252") * 501), {}, "line 1: .*too large to detect.*--encoding"),
        (gzip.compress(gzip.compress(b"a")), {}, "compressed twice"),
        (gzip.compress(saved([{"prompt": "a"}])), {}, "Parquet inside gzip"),
        (b"\x28\xb5\x2f\xfd", {}, "zstdcat"),
        (saved(VERL)[:-20], {}, "^it cannot be read as Parquet"),
        (b"version https://git-lfs", {"suffix": ".parquet"}, "^it cannot be read as Parquet"),
        (saved(VERL), {"format": "csv"}, "this file is Parquet"),
        (saved(VERL), {"encoding": "utf-8"}, "--encoding and --quotes are not for Parquet"),
        (saved({"a": [1]}), {}, r"^there is no 'prompt' in \['a'\]"),
        (saved({"prompt": ["a", None]}), {}, "row 2: the prompt is empty"),
        (saved({"prompt": [CHAT, [*CHAT, {"role": "user"}]]}), {}, r"row 2: messages\[1\] has no content"),
        (saved({"prompt": [[{"role": "user", "content": ""}]]}), {}, "row 1: the prompt is empty"),
        (saved({"prompt": [b"a", b"\xff"]}), {}, "row 2: it cannot be read as Parquet .*utf-8"),
        (saved({"prompt": ["a"] * 40 + ["b" * 2000]}), {}, "row 41: a row may hold 1,000 bytes, and this has 2,004"),
        (saved({"prompt": ["a", "b" * 2000]}, row_group_size=1), {}, "row 2: .*the row group that starts here"),
        (saved({"prompt": [[0] * 2000]}), {}, "row 1: .*the row group that starts here"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(monkeypatch, data, given, problem):
    monkeypatch.setattr(compression, "MAX_BYTES", 100_000)
    monkeypatch.setattr(decoding, "_MAX_DETECTED_BYTES", 1000)
    monkeypatch.setattr(parquet, "MAX_ROW_BYTES", 1000)
    with pytest.raises(UnreadableError, match=problem):
        read(data, **given)


def test_parquet_without_pyarrow_names_the_extra(monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda _: None)
    with pytest.raises(extras.StartupError, match="the 'parquet' extra"):
        read(saved(VERL))
