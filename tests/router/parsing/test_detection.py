from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from rolltap.router.chat.families.default import DefaultFamily
from rolltap.router.parsing import detect_formats
from tests.support.templates import template_path

FORMATS = {
    "qwen3": ("qwen3", "hermes"),
    "qwen2_5": ("none", "hermes"),
    "qwen3_coder": ("none", "qwen3_coder"),
    "qwen3_5_think": ("qwen3", "qwen3_coder"),
    "qwen3_thinking_2507": ("deepseek_r1", "hermes"),
    "qwen3_instruct_2507": ("none", "hermes"),
    "nemotron_3_nano": ("nemotron_v3", "qwen3_coder"),
    "nemotron_3_super": ("nemotron_v3", "qwen3_coder"),
    "glm4moe": ("qwen3", "glm"),
    "deepseek_r1_distill": ("deepseek_r1", "deepseek_v3"),
    "deepseekv3": ("deepseek_r1", "deepseek_v3"),  # trl's copy opens reasoning in the generation prompt
    "llama3_1": ("none", "llama3"),
    "smollm2": ("none", "none"),
}


@pytest.mark.parametrize("name", FORMATS)
def test_real_templates(name):
    assert detect_formats(template_path(name).read_text(encoding="utf-8")) == FORMATS[name]


def test_smollm3():
    path = Path(hf_hub_download("HuggingFaceTB/SmolLM3-3B", "chat_template.jinja"))
    assert detect_formats(path.read_text(encoding="utf-8")) == ("qwen3", "hermes")


@pytest.mark.parametrize(
    "source",
    [
        "{% if add_generation_prompt %}A:{% if deep %}<think>{% endif %}{% endif %}",
        "{% if thinking and add_generation_prompt %}<think>{% endif %}",
        "{% if add_generation_prompt %}<think></think>{% endif %}",
        "Reason inside <think>.",
    ],
)
def test_a_template_that_may_not_open_reasoning_is_qwen3(source):
    assert detect_formats(source) == ("qwen3", "none")


def test_markers():
    assert sorted(DefaultFamily.markers) == ["</think>", "</tool_call>", "<think>", "<tool_call>"]
