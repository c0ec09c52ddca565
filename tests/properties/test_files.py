"""Files of prompts, and audits."""

import csv
import io
import json
from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rolltap.cli.commands.generate.prompts import json_values
from rolltap.cli.commands.generate.prompts.entry import UnreadableError
from rolltap.cli.commands.generate.prompts.file import PromptFile
from rolltap.page.audits import read_audit
from rolltap.serving.process.startup import StartupError
from tests.support.fuzzing import altered, damaged, texts

PROMPTS = st.lists(
    st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")).map("Say {}".format), min_size=1
)
MARKED = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
CALL = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
CHAT = {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}], "tool_calls": [CALL]}], "id": 1}
WORDS = ("prompt", "messages", "text", "sep=", "sep=;\n", '"prompt":', "[1]", "\ufeff", *',;\t|"\n\r[]{} é\x85\xa0')
AUDIT = {"request_id": "r", "verdict": "ok", "logprob_gaps": [0.5, "NaN"], "kl": 0.1, "causes": [{"text": "a"}]}


def read(data, suffix, column=None, encoding=None):
    return list(PromptFile(io.BytesIO(data), suffix, lambda note: None, format=None, column=column, encoding=encoding))


@given(PROMPTS, MARKED, st.sampled_from(",;\t|"), st.sampled_from(["\n", "\r\n"]))
def test_a_table_gives_back_what_the_csv_module_wrote(prompts, encoding, delimiter, ending):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=ending).writerows([("id", "prompt"), *enumerate(prompts)])
    entries = read(text.getvalue().encode(encoding), ".csv")
    assert [(int(entry.fields["id"]), entry.prompt) for entry in entries] == list(enumerate(prompts))


@given(PROMPTS, MARKED, st.booleans(), st.booleans(), st.integers(1, 40))
def test_json_is_read_alike_wherever_its_blocks_end(prompts, encoding, as_array, escaped, block):
    rows = [{"prompt": prompt, "id": 1000.5 + index} for index, prompt in enumerate(prompts)]
    lines = [json.dumps(row, ensure_ascii=escaped) for row in rows]
    text = "[" + ",\n".join(lines) + "]" if as_array else "\n".join(lines)
    with patch.object(json_values, "_BLOCK", block):
        entries = read(text.encode(encoding), ".json")
    assert [{"prompt": entry.prompt, **entry.fields} for entry in entries] == rows
    assert [entry.line for entry in entries] == list(range(1, len(rows) + 1))


@given(PROMPTS, MARKED, st.sampled_from(["\n", "\r\n"]))
def test_each_line_of_a_text_file_is_a_prompt(prompts, encoding, ending):
    prompts = [prompt.replace("\n", " ") for prompt in prompts]
    file = io.BytesIO(ending.join(prompts).encode(encoding))
    entries = PromptFile(file, ".txt", lambda note: None, format="text", column=None, encoding=None)
    assert [(entry.line, entry.prompt) for entry in entries] == list(enumerate(prompts, 1))


@given(
    damaged(st.builds(str.encode, texts(*WORDS, max_size=16) | altered(CHAT).map(json.dumps), MARKED)),
    st.sampled_from(["", ".txt", ".csv", ".tsv", ".json"]),
    st.sampled_from([None, "1", "text"]),
    st.sampled_from([None, None, "utf-16", "shift_jis"]),
)
@example(b"a\xa0b", "", None, None)
@example(b"ab", "", None, "utf-16")
@example(b'sep="\nprompt\na', ".csv", None, None)
def test_any_file_gives_prompts_or_names_a_line(data, suffix, column, encoding):
    with suppress(UnreadableError):
        assert all(entry.prompt and entry.line >= 1 for entry in read(data, suffix, column, encoding))


def audit_in(folder, document):
    (folder / "audit.json").write_text(document)
    record = SimpleNamespace(request_id="r", prompt_token_ids=[0], all_token_ids=[0, 1, 2])
    return read_audit(folder / "audit.json", record)


@pytest.mark.parametrize("document", [AUDIT, {"request_id": "r", "turns": [AUDIT]}])
def test_a_good_audit_is_read(tmp_path, document):
    audit = audit_in(tmp_path, json.dumps(document))
    assert (audit["verdict"], audit["remarks"], audit["kl"]) == ("ok", ["a"], 0.1)
    assert list(map(repr, audit["logprob_gaps"])) == ["0.5", "nan"]


@given(document=damaged(altered({"request_id": "r", "turns": [AUDIT]}, names=list(AUDIT)).map(json.dumps)))
@example(document=json.dumps(AUDIT))
def test_any_audit_is_read_or_refused(tmp_path_factory, document):
    try:
        audit = audit_in(tmp_path_factory.getbasetemp(), document)
    except StartupError as refusal:
        assert document != json.dumps(AUDIT) and str(refusal).startswith("--audit ")
    else:
        assert len(audit["logprob_gaps"]) in (0, 2)
        assert all(isinstance(text, str) for text in [audit["verdict"], *audit["remarks"]])
