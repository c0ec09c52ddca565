"""Files of prompts, as people save them."""

import csv
import io
import json
import tracemalloc

import pytest

from rolltap.cli.commands.generate.prompts.entry import UnreadableError
from rolltap.cli.commands.generate.prompts.file import PromptFile

TABLE = 'id,prompt\n1,"Café, or ""tea""?"\n2,"two\nlines"\n3,last\n'
PROMPTS = ['Café, or "tea"?', "two\nlines", "last"]
CHAT = [{"role": "user", "content": "hi"}]
JOINABLE = 'id\tprompt\n1\t"Well\n2\tb\n3\tc\n4\ta pipe of 12"\n'


def read(data, suffix="", notes=None, **given):
    file = io.BytesIO(data if isinstance(data, bytes) else data.encode())
    note = ([] if notes is None else notes).append
    return list(PromptFile(file, suffix, note, **{"format": None, "column": None, "encoding": None, **given}))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_encodings_and_line_endings(encoding, ending):
    notes = []
    entries = read(TABLE.replace("\n", ending).encode(encoding), ".csv", notes)
    assert [(e.line, e.prompt, e.fields["id"]) for e in entries] == list(zip([2, 3, 5], PROMPTS, "123", strict=True))
    assert sum("Windows-1252" in note for note in notes) == (encoding == "cp1252")
    assert len(notes) == (encoding == "cp1252") + (ending != "\n")


@pytest.mark.parametrize(
    ("suffix", "data", "given", "expected"),
    [
        (".csv", "id;Prompt \n1;a, b\n;\n\n2;c\n", {}, [(2, "a, b"), (5, "c")]),
        (".csv", "sep=:\nid:PROMPT\n1:a;b\n", {}, [(3, "a;b")]),
        (".csv", "Prompts,\nMade on Monday,\n,\nid,prompt\n1,a\n", {}, [(5, "a")]),
        (".csv", "Prompts, March\nid,prompt\n1,a\n", {}, [(3, "a")]),
        (".csv", "Made by,Ann\n\nid,prompt\n1,a\n", {}, [(4, "a")]),
        (".csv", 'id, prompt\n1, "a, b"\n', {}, [(2, "a, b")]),
        (".csv", "prompt\na, b; c\nd, text\n", {}, [(2, "a, b; c"), (3, "d, text")]),
        (".csv", "id,prompt\n1,a\nid,prompt\n2,b\n", {}, [(2, "a"), (4, "b")]),
        (".csv", "question,kind\na,prompt\n", {}, [(2, "a")]),
        (".csv", "prompt,My Ask\na,b\n", {"column": "my_ask"}, [(2, "b")]),
        (".csv", "1,a\n2,b\n", {"column": "2"}, [(1, "a"), (2, "b")]),
        (".csv", 'id,input_ids\n1,"[1, 2]"\n', {}, [(2, [1, 2])]),
        (".txt", "id\tprompt\n1\ta, b\n", {}, [(2, "a, b")]),
        (".txt", "a, b \n\n \n[INST] c\u2028d", {}, [(1, "a, b "), (4, "[INST] c\u2028d")]),
        (".txt", "Привет".encode("cp1251"), {"encoding": "cp1251"}, [(1, "Привет")]),
        (".txt", "£5 + £3 =".encode("cp1252"), {}, [(1, "£5 + £3 =")]),
        (".txt", '<meta charset="cp1252"> é', {}, [(1, '<meta charset="cp1252"> é')]),
        (".txt", "no mark".encode("utf-16-le"), {"encoding": "utf-16-le"}, [(1, "no mark")]),
        (".txt", '{"prompt": "a"}', {"format": "text"}, [(1, '{"prompt": "a"}')]),
        (".jsonl", '"a"\n\n[1, 2]\n\ufeff{"Prompt": "b"}', {}, [(1, "a"), (3, [1, 2]), (4, "b")]),
        ("", "[1, 2]\n[3]\n", {}, [(1, [1, 2]), (2, [3])]),
        ("", f"{json.dumps(CHAT)}\n{json.dumps({'messages': CHAT})}", {}, [(1, CHAT), (2, CHAT)]),
        (".json", '[\n "a",\n {\n  "question": "b"\n },\n [7]\n]', {}, [(2, "a"), (3, "b"), (6, [7])]),
    ],
)
def test_a_file_gives_its_prompts_and_their_lines(suffix, data, given, expected):
    assert [(entry.line, entry.prompt) for entry in read(data, suffix, **given)] == expected


@pytest.mark.parametrize(
    ("suffix", "data", "problem"),
    [
        (".csv", "id,prompt\n1,a\n2,b, c\n", "line 3: it has 3 cells"),
        (".csv", 'id,prompt\n1,"a\n2,b\n', "line 2: a quote does not close"),
        (".csv", "id,prompt\n1,\n", "line 2: the prompt is empty"),
        (".csv", "prompt,id\na,1\nTotal: 1\n", "line 3: it has 1 cell"),
        (".csv", "a,b\nprompt,d\ne,f\n", "line 1: no column is called 'prompt'"),
        (".csv", "prompt,Prompt\na,b\n", "line 1: each of"),
        (".csv", b"PK\x03\x04", "workbook"),
        (".txt", "é\n".encode() + b"caf\xe9\n", "line 2: it is not utf-8"),
        (".txt", b"a\n" + "Привет, как дела? Расскажи мне сказку".encode("cp1251"), "line 2: .* --encoding"),
        (".txt", "no mark".encode("utf-16-le"), "line 1: .* --encoding"),
        (".txt", "prompt\na\n", "line 1: .* --format"),
        (".txt", '{"prompt": "a"}\n', "line 1: .* --format"),
        ("", '"a"\n', "line 1: .* --format"),
        (".jsonl", '"a"\n{"prompt": "b"\n"c"\n', "line 2: it is not valid JSON"),
        (".jsonl", '"a"\n{"prompt":\n', "line 2: .*the input ends inside it"),
        (".jsonl", '"a"\n{"question": "b", "input": "c"}', "line 2: each of"),
        (".jsonl", '{"instruction": "b", "input": [1]}', "line 1: .* must be text"),
        (".jsonl", '{"conversations": [{"from": "narrator", "value": "a"}]}', "line 1: .*'narrator'"),
        (".csv", 'prompt\n"[{""role"": ""user"", ""content"": ""cut sho"\n', "line 2: .* not valid JSON"),
        (".csv", 'id,prompt\n1,"Open" on a door\n', "line 2: .* --quotes text"),
        (".tsv", JOINABLE, "line 2: .* --quotes csv .* --quotes text"),
        (".tsv", 'prompt\n"a\nb\n12"\n', "line 2: .* --quotes csv .* --quotes text"),
        (".tsv", 'id\tprompt\n1\t"a ""b"""\n2\ta 12" pipe\n', "line 3: .* line 2 .* --quotes"),
        (".tsv", 'id\tprompt\n1\t"a\nb"\n2\t"cut sho', "line 4: a quote does not close"),
        (".jsonl", '{"prompt": "a", "prompt": "b"}', "line 1: .* twice"),
        (".jsonl", '"a"\n[1, true]', "line 2: a prompt is a string"),
        (".jsonl", '"\\ud800"', "line 1: .* Unicode"),
        (".jsonl", '["a"]\n["b"]', "line 2: an array of prompts"),
        (".jsonl", '{"messages": [{"role": "User", "content": "a"}]}', "line 1: .*role"),
        (".json", '["a", 5]', "line 1: .*item 2"),
        (".json", '["a",\n"b"', "line 2: it is not valid JSON"),
    ],
)
def test_what_cannot_be_read_is_named_by_line(suffix, data, problem):
    with pytest.raises(UnreadableError, match=problem):
        read(data, suffix)


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    "prompts",
    [
        ['"Open" on a shop door', "b"],
        ['"Well', "b"],
        ['"Hello"', "b"],
        ['"Well, well"', 'a 12" pipe'],
        ['"Well', 'a pipe of 12"', '"Open" on a shop door'],
    ],
    ids=str,
)
@pytest.mark.parametrize("row", ["{}", "7\t{}", "{}\t7"])
def test_quotes_are_text_in_a_tsv_that_no_spreadsheet_wrote(prompts, row):
    data = "".join(row.format(each) + "\n" for each in ["prompt", *prompts])
    assert [entry.prompt for entry in read(data, ".tsv")] == prompts


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("prompt", ['"Open" on a shop door', '"Hello"', "two\nlines", "a\tb", "plain"])
def test_a_spreadsheets_tsv_keeps_its_quoting(quoting, prompt):
    data = table([("id", "prompt", "kind"), (1, prompt, "x")], delimiter="\t", quoting=quoting)
    assert [(entry.prompt, entry.fields) for entry in read(data, ".tsv")] == [(prompt, {"id": "1", "kind": "x"})]


def test_a_flag_chooses_what_quotes_mean():
    assert [entry.prompt for entry in read(JOINABLE, ".tsv", quotes="text")] == ['"Well', "b", "c", 'a pipe of 12"']
    assert [entry.prompt for entry in read(JOINABLE, ".tsv", quotes="csv")] == ["Well\n2\tb\n3\tc\n4\ta pipe of 12"]


@pytest.mark.parametrize(("ending", "prompt"), [("\n", "GET /\r\nHost: a\r\n"), ("\n", "a\rb"), ("\r\n", "a\rb\nc")])
def test_a_cell_keeps_line_breaks_of_another_kind_than_the_files(ending, prompt):
    data = table([["prompt"], [prompt], ["last"]], lineterminator=ending, quoting=csv.QUOTE_ALL)
    assert [entry.prompt for entry in read(data, ".csv")] == [prompt, "last"]


def in_each_format(objects):
    """The objects as JSON Lines, as a JSON array, and as tables whose lists are written as JSON and as Python's."""
    yield ".jsonl", "\n".join(map(json.dumps, objects))
    yield ".json", json.dumps(objects, indent=1)
    for suffix, delimiter, spell in (".csv", ",", json.dumps), (".tsv", "\t", json.dumps), (".csv", ";", repr):
        cells = [[spell(value) if isinstance(value, list) else value for value in each.values()] for each in objects]
        yield suffix, table([objects[0], *cells], delimiter=delimiter)


@pytest.mark.parametrize("column", [None, "instruction"])
@pytest.mark.parametrize(("name", "others"), [("input", {}), ("Input", {"text": "with the answer"}), ("context", {})])
def test_an_instruction_comes_with_its_input(column, name, others):
    pairs = [("Sort this list.", "3, 1, 2"), ("Name a colour.", ""), ("Name a fruit.", None), ("Double it.", 0)]
    objects = [{"instruction": instruction, name: given, "output": "x", **others} for instruction, given in pairs]
    prompts = ["Sort this list.\n\n3, 1, 2", "Name a colour.", "Name a fruit.", "Double it.\n\n0"]
    for suffix, data in in_each_format(objects):
        entries = read(data, suffix, column=column)
        assert [(e.prompt, e.fields) for e in entries] == [(each, {"output": "x", **others}) for each in prompts]


HUMAN, GPT = {"from": "human", "value": "hi"}, {"from": "gpt", "value": "hello"}
LONGER = [*CHAT, {"role": "assistant", "content": "hello"}, *CHAT]


@pytest.mark.parametrize(
    ("given", "prompt", "kept"),
    [
        ({"turns": ["Name a colour."]}, "Name a colour.", False),
        ({"turns": ["Name a colour.", "And another."]}, "Name a colour.", True),
        ({"turns": [{"content": "Name a colour."}]}, "Name a colour.", False),
        ({"conversations": [HUMAN]}, CHAT, False),
        ({"conversations": [HUMAN, GPT, HUMAN]}, LONGER, False),
        ({"conversations": [HUMAN, GPT, HUMAN, GPT]}, LONGER, True),
        ({"conversations": [HUMAN], "system": "Be brief."}, [{"role": "system", "content": "Be brief."}, *CHAT], False),
        ({"conversation": LONGER[:2]}, CHAT, True),
        ({"prompt": LONGER}, LONGER, False),
        ({"question": CHAT}, CHAT, False),
        ({"messages": CHAT}, CHAT, False),
        ({"prompt": json.dumps(CHAT) + " as YAML, please"}, json.dumps(CHAT) + " as YAML, please", False),
        ({"prompt": '[{"role": "admin"}]'}, '[{"role": "admin"}]', False),
    ],
    ids=str,
)
def test_turns_and_conversations_in_any_format(given, prompt, kept):
    name = next(iter(given))
    for suffix, data in in_each_format([{"id": "1", **given}]):
        for column in None, name:
            [entry] = read(data, suffix, column=column)
            assert (entry.prompt, [*entry.fields]) == (prompt, ["id", name] if kept else ["id"])


def test_a_tables_tools_are_a_list_as_in_json():
    tools = [{"type": "function", "function": {"name": "f"}}]
    for suffix, data in in_each_format([{"messages": CHAT, "tools": tools}]):
        assert read(data, suffix)[0].fields == {"tools": tools}


def test_a_field_that_the_prompt_may_need_gets_a_note():
    notes = []
    read('{"question": "Who won?", "context": "Ann won."}', ".jsonl", notes)
    assert "the field 'context' is copied to the results, and is not part of the prompt" in notes


@pytest.mark.parametrize("indent", [None, 1])
def test_values_span_the_blocks_that_are_read(indent):
    prompts = [f"é{index} " * (index % 50 + 1) for index in range(2000)] + ["x" * 300_000]
    entries = read(json.dumps([{"prompt": p, "ok": True} for p in prompts], indent=indent), ".json")
    assert [entry.prompt for entry in entries] == prompts
    assert entries[-1].line == (2 + 4 * 2000 if indent else 1)


def test_memory_does_not_grow_with_a_utf_8_file(tmp_path):
    path = tmp_path / "large.txt"
    path.write_bytes((b"x" * 9999 + b"\n") * 2000 + "é".encode())
    tracemalloc.start()
    try:
        with path.open("rb") as file:
            count = sum(1 for _ in PromptFile(file, ".txt", print, format="text", column=None, encoding=None))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 2001
    assert peak < path.stat().st_size / 10


def test_a_long_cell_is_read_and_no_column_is_lost():
    [entry] = read(f"a,prompt,a,,\n1,{'x' * 300_000},2,3,\n", ".csv")
    assert (entry.prompt, entry.fields) == ("x" * 300_000, {"a": "1", "a 3": "2", "column 4": "3"})
