"""The round trip of `rolltap check-template`, on every template in trl."""

from rolltap.router.chat.families.registry import load_family
from rolltap.router.chat.round_trip import RoundTrip
from rolltap.router.chat.template_check import TemplateCheck
from tests.support.templates import marked_tokenizer, template_names, template_path

# These show tools, but never write a call, so nothing tells their format.
WRITE_NO_CALLS = {"lfm2", "lfm2_training", "lfm2_v3", "lfm2_v3_training"}
# These read only lists of parts, and so take no chat at all.
TAKE_NO_TEXT = ("idefics", "llava_next", "smolvlm")


def test_every_template_passes_or_has_its_tools_refused_with_the_reason(monkeypatch):
    faults, examples, parsing_fault = {}, [], RoundTrip.parsing_fault

    def once_for_each_reply(trip, example):
        """Many templates write the same reply, and parsing it at every split takes most of the time."""
        examples.append(example)
        key = str(trip._family.parser_names), trip._family.shown_tokens, example.prompt[-12:], example.output
        if key not in faults:
            faults[key] = parsing_fault(trip, example)
        return faults[key]

    monkeypatch.setattr(RoundTrip, "parsing_fault", once_for_each_reply)
    passed, refused, with_reasoning = set(), set(), set()
    for name in template_names():
        family = load_family(marked_tokenizer(template_path(name).read_text()))
        answer, calls = TemplateCheck(family).round_trips()
        assert answer.verdict in ("ok", "skipped"), (name, answer)
        if calls.verdict == "ok":
            passed.add(name)
            assert examples[-1].end in {*family.stop_token_ids, *family.template.ids_of(["</s>"])}, name
            if examples[-1].conversation.messages[1].reasoning_content:
                with_reasoning.add(name)
        elif family.template.shows_tools({}) and not name.startswith(TAKE_NO_TEXT):
            refused.add(name)
            assert (calls.verdict, "no tool format" in calls.reason) == ("refused", True), (name, calls)
        else:
            assert calls.verdict == "refused", (name, calls)
            assert "leaves tools out" in calls.reason or name.startswith(TAKE_NO_TEXT), (name, calls)

    assert refused == WRITE_NO_CALLS
    assert len(passed) >= 0.9 * len(passed | refused)
    assert with_reasoning >= {"gptoss", "glm4moe", "glm5", "deepseekv4_1_flash", "mistral_medium_3_5", "gemma4_v5"}
