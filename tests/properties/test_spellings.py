"""The small grammars. A good spelling means what it should, and any other is refused in our own words."""

import json
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from urllib.parse import quote, urlsplit

import pytest
import typer
from hypothesis import example, given
from hypothesis import strategies as st

from rolltap._wire import hooks
from rolltap._wire.errors import InvalidRequestError
from rolltap.cli.commands.generate.flags import capture_of
from rolltap.cli.flags.filters import parse_time
from rolltap.client._capture import Capture, capture_message
from rolltap.router.fleet.addresses import normal_url
from rolltap.router.parsing import exact_json
from rolltap.serving.process.startup import StartupError
from rolltap.telemetry.clickhouse.remote import _parse_url
from rolltap.telemetry.config import ServerConfig
from tests.router.parsing.replies import coder, hermes, parse, tool
from tests.support.fuzzing import JSON, altered, damaged, texts

HUGE = "9" * 5000  # more digits than int() takes
HOOKS = {"embed": [], "q": [0, 1], "attn_pattern": [0, 1], "model.layers.*.mlp": [0, 1]}
URLS = ["grpc://Worker-1.local:7402/", "http://127.0.0.1:80", "https://[::1]:443"]
SCHEMA = {"anyOf": [{"type": ["integer", "array", "object"]}, {"$ref": "#/properties/x"}]}


@given(JSON, st.sampled_from(["1.50", "-0", "1E+2", "1e999", "9" * 30]))
def test_exact_json_gives_back_any_value_and_a_numbers_own_digits(value, number):
    text = f"[{json.dumps(value, ensure_ascii=False)}, {number}]"
    assert exact_json.dumps(exact_json.loads(text)) == text


@given(damaged(JSON.map(json.dumps)) | texts(*'[]{}:,"-.e1\\', "NaN", "1.50", '"\\ud800"', "[" * 2000))
@example("NaN")
@example('"\\ud800"')
def test_exact_json_takes_exactly_what_standard_json_takes(text):
    try:
        expected = json.loads(text, parse_constant=int)  # int() refuses NaN and Infinity
        json.dumps(expected, ensure_ascii=False).encode()  # raises for a lone surrogate
    except (ValueError, RecursionError):
        with pytest.raises(ValueError, match=r"line \d+ column|is not JSON|nested too deeply|surrogates"):
            exact_json.dumps(exact_json.loads(text))
    else:
        assert json.loads(exact_json.dumps(exact_json.loads(text))) == expected


@given(st.dictionaries(st.text(), JSON))
def test_a_call_keeps_any_arguments(arguments):
    text = json.dumps(arguments, ensure_ascii=False)
    assert parse([hermes(text)], "none", "hermes") == ("", "", [("f", text)])


@given(altered(SCHEMA), JSON.map(json.dumps) | texts("1", "e", "-", "9" * 30, "true", "[", "]"))
@example(SCHEMA, "1e" + "9" * 30)
def test_a_bare_argument_is_its_text_or_the_value_that_it_spells(schema, text):
    _, _, [(_, arguments)] = parse([coder(x=text)], "none", "qwen3_coder", tools=[tool(x=schema)])
    value = json.loads(arguments)["x"]
    try:
        spelled = json.loads(text.strip().lower() if isinstance(value, bool) else text)
    except ValueError:  # a list or an object may also be written as Python writes it
        assert value == text or text.strip()[0] == {list: "[", dict: "{"}[type(value)]
    else:
        assert value in (text, spelled)


@given(st.integers() | st.lists(JSON, max_size=3) | st.dictionaries(st.text(), JSON, max_size=3))
def test_a_bare_argument_of_its_schemas_type_is_read_as_that_type(value):
    _, _, [(_, arguments)] = parse([coder(x=json.dumps(value))], "none", "qwen3_coder", tools=[tool(x=SCHEMA)])
    assert json.loads(arguments) == {"x": value}


@pytest.mark.parametrize(
    ("name", "sites"),
    [
        ("hook_embed", [("embed", None)]),
        ("q", [("q", 0), ("q", 1)]),
        ("blocks.1.attn.hook_q:norm", [("q:norm", 1)]),
        ("blocks.0.attn.hook_pattern", [("attn_pattern", 0)]),
        ("model.layers.1.mlp", [("model.layers.*.mlp", 1)]),
    ],
)
def test_a_hooks_spellings_name_its_sites(name, sites):
    assert list(hooks.sites(capture_message(Capture([name])), HOOKS)) == sites


@given(texts("blocks.", "hook_", "attn.", "q", "pattern", "embed", "model.layers.", ".mlp", *"01.*٣", ":norm", HUGE))
@example("blocks.1.attn.hook_q:norm")
@example("q")
def test_a_hook_is_one_that_the_model_has(name):
    try:
        sites = hooks.sites(capture_message(Capture([name])), HOOKS)
    except InvalidRequestError as refusal:
        assert name not in HOOKS and refusal.field.startswith("capture.")
    else:
        assert sites and all(layer in (HOOKS[hook.removesuffix(":norm")] or [None]) for hook, layer in sites)


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 5)), min_size=1, max_size=5), st.sampled_from(["", " "]))
def test_layer_ranges_include_both_ends(ranges, gap):
    text = f",{gap}".join(f"{first}{gap}-{first + more}" if more else str(first) for first, more in ranges)
    expected = [first + step for first, more in ranges for step in range(more + 1)]
    assert capture_message(Capture(["q"], text)).layers == expected


@given(st.integers(0, 4095), st.integers(0, 2**31 - 1), st.integers(1, 2**31))
def test_the_capture_flags_give_their_layers_and_window(last, start, length):
    message = capture_message(capture_of(["q, k"], f"0-{last}", f"{start}:{start + length}", None, None, False))
    assert (message.hooks, message.layers) == (["q", "k"], list(range(last + 1)))
    assert (message.start, message.end) == (start, start + length)


@given(st.none() | texts(*"019-, ²٣", "9" * 12, HUGE, max_size=4), st.none() | texts(*"1:٣", "9" * 12, "prompt", HUGE))
@example(None, f"1:{HUGE}")
@example("0-2000000000", None)
def test_any_layers_and_tokens_are_read_or_refused(layers, tokens):
    with suppress(InvalidRequestError, typer.BadParameter):
        message = capture_message(capture_of(["q"], layers, tokens, None, None, False))
        assert len(message.layers) <= 4096
        assert min(message.layers, default=0) >= 0


@given(
    st.sampled_from(["grpc", "http", "https"]),
    st.from_regex(r"[a-z][a-z0-9-]{0,9}\.local", fullmatch=True)
    | st.ip_addresses(v=4).map(str)
    | st.ip_addresses(v=6).map("[{}]".format),
    st.integers(1, 65535),
)
def test_a_good_worker_url_loses_only_its_case_and_its_last_slash(scheme, host, port):
    url = f"{scheme}://{host}:{port}"
    assert [normal_url(text) for text in (url, url.upper(), f"{url}/")] == [url] * 3


@given(damaged(st.sampled_from(URLS)))
@example(URLS[0])
@example("http://[1]:80")
@example("http://[:::]:80")
def test_a_worker_url_has_one_spelling_which_names_the_same_place(text):
    if (url := normal_url(text)) is None:
        assert text not in URLS
    else:
        assert normal_url(url) == url
        ours, theirs = urlsplit(url), urlsplit(text.lower())
        assert (ours.scheme, ours.hostname, ours.port) == (theirs.scheme, theirs.hostname, theirs.port)


@given(damaged(st.sampled_from(["https://me:hunter2@[::1]:8443/db", "http://me:hunter2@localhost"])))
def test_a_refused_clickhouse_url_is_never_repeated(url):
    try:
        login, database = _parse_url(ServerConfig(url))
    except StartupError as refusal:
        assert "hunter2" not in str(refusal)
    else:
        assert login["host"] and not set(database) & set("`'\\ ")


@given(st.text(min_size=1))
def test_a_clickhouse_url_holds_any_password(password):
    login, database = _parse_url(ServerConfig(f"https://me:{quote(password, safe='')}@[::1]:9/db"))
    assert login == {"interface": "https", "host": "::1", "port": 9, "username": "me", "password": password}
    assert database == "db"


@given(st.datetimes(datetime(1971, 1, 1), timezones=st.just(UTC)), st.integers(0, 999), st.integers(0, 999))
def test_times_and_ages(time, days, minutes):
    assert parse_time(time.isoformat()) == time
    before, then, after = datetime.now(UTC), parse_time(f"{days}d{minutes}m"), datetime.now(UTC)
    assert before <= then + timedelta(days, minutes=minutes) <= after


@given(damaged(st.sampled_from(["2026-03-01T14:30Z", "0001-01-01", "9999-12-31T23:59-23:00", "1.5h30m", HUGE + "w"])))
def test_any_time_is_read_or_refused(text):
    with suppress(typer.BadParameter):
        assert parse_time(text).tzinfo is UTC
