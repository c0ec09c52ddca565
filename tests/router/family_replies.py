"""For each family, a template and a reply that calls `add`. The replies and two short templates are model-written."""

from typing import NamedTuple

from tests.support.templates import template_path

PROPERTIES = {"a": {"type": "integer", "description": "A"}, "unit": {"type": "string", "description": "Its unit"}}
ADD = {
    "type": "function",
    "function": {"name": "add", "description": "Adds", "parameters": {"type": "object", "properties": PROPERTIES}},
}
ARGUMENTS = '{"a": 2, "unit": "kg"}'
SHOW_TOOLS = "{{ tools | tojson if tools }}"

# trl has no copy of these two models' templates. These write turns, calls and results as the models' own do.
MINIMAX = (
    SHOW_TOOLS + "{% for m in messages %}]~b]{{ 'ai' if m.role == 'assistant' else m.role }}\n"
    "{% if m.role == 'tool' %}"
    "{{ raise_exception('no call') if not (loop.previtem.tool_calls or loop.previtem.role == 'tool') }}"
    "<response>{{ m.content }}</response>{% else %}"
    "{{ '<think>\n' ~ m.reasoning_content ~ '\n</think>\n\n' if m.reasoning_content }}{{ m.content }}{% endif %}"
    "{% if m.tool_calls %}<minimax:tool_call>\n"
    '{% for c in m.tool_calls %}<invoke name="{{ c.function.name }}">\n'
    '{% for k, v in c.function.arguments.items() %}<parameter name="{{ k }}">{{ v }}</parameter>\n{% endfor %}'
    "</invoke>\n{% endfor %}</minimax:tool_call>{% endif %}[e~[\n{% endfor %}"
    "{% if add_generation_prompt %}]~b]ai\n<think>\n{% endif %}"
)
KIMI = (
    SHOW_TOOLS + "{% for m in messages %}"
    "{{ {'user': '<|im_user|>', 'assistant': '<|im_assistant|>'}.get(m.role, '<|im_system|>') }}{{ m.role }}"
    "<|im_middle|>{{ '## Return of ' ~ m.tool_call_id ~ '\n' if m.role == 'tool' }}"
    "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% if m.tool_calls %}<|tool_calls_section_begin|>{% for c in m.tool_calls %}<|tool_call_begin|>{{ c.id }}"
    "<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}<|tool_call_end|>{% endfor %}"
    "<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>{% endif %}"
)


class Reply(NamedTuple):
    source: str
    output: str
    end: str  # the token that stops the model
    join: str  # what follows it for the result "4"
    variables: dict = {}  # noqa: RUF012
    reasoning: str = "Use add."


def trl(name):
    return template_path(name).read_text()


def wide(text):
    """Spells markers as DeepSeek does."""
    return text.replace("|", "\uff5c").replace("~", "\u2581")


_ANALYSIS = "<|channel|>analysis<|message|>Use add.<|end|><|start|>assistant"
_HARMONY_JOIN = '<|start|>functions.add to=assistant<|channel|>commentary<|message|>"4"<|end|><|start|>assistant'
_GLM_CALL = "<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>2</arg_value>\n<arg_key>unit</arg_key>\n<arg_value>kg</arg_value>\n</tool_call>"  # noqa: E501
_DEEPSEEK_CALL = "Use add.</think><|tool~calls~begin|><|tool~call~begin|>%s<|tool~call~end|><|tool~calls~end|>"
_DEEPSEEK_RESULT, _DEEPSEEK_END = "<|tool~output~begin|>4<|tool~output~end|>", wide("<|end~of~sentence|>")

_QWEN_JOIN = "\n<|im_start|>user\n<tool_response>\n4\n</tool_response>%s<|im_end|>\n<|im_start|>assistant\n"
_CODER_CALL = (
    "<tool_call>\n<function=add>\n<parameter=a>\n2\n</parameter>\n<parameter=unit>\nkg\n</parameter>\n</function>\n"
    "</tool_call>"
)

REPLIES = {
    "Qwen3": Reply(
        trl("qwen3"),
        f'<think>\nUse add.\n</think>\n\n<tool_call>\n{{"name": "add", "arguments": {ARGUMENTS}}}\n</tool_call>',
        "<|im_end|>",
        _QWEN_JOIN % "",
    ),
    "Qwen3.5": Reply(
        trl("qwen3_5_think"), f"Use add.\n</think>\n\n{_CODER_CALL}", "<|im_end|>", _QWEN_JOIN % "" + "<think>\n"
    ),
    "Nemotron 3": Reply(
        trl("nemotron_3_nano"), f"Use add.\n</think>\n{_CODER_CALL}\n", "<|im_end|>", _QWEN_JOIN % "\n" + "<think>\n"
    ),
    "gpt-oss": Reply(
        trl("gptoss"),
        f"{_ANALYSIS} to=functions.add<|channel|>commentary json<|message|>{ARGUMENTS}",
        "<|call|>",
        _HARMONY_JOIN,
    ),
    "gpt-oss, as the model writes": Reply(
        trl("gptoss"),
        _ANALYSIS + '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a":2,"unit":"kg"}',
        "<|call|>",
        _HARMONY_JOIN,
    ),
    "Mistral": Reply(
        trl("mistral_medium_3_5"),
        f"[THINK]Use add.[/THINK][TOOL_CALLS]add[ARGS]{ARGUMENTS}",
        "</s>",
        "[TOOL_RESULTS]4[/TOOL_RESULTS]",
        {"reasoning_effort": "high"},
    ),
    "Gemma 4": Reply(
        trl("gemma4_v5"),
        '<|channel>thought\nUse add.\n<channel|><|tool_call>call:add{a:2,unit:<|"|>kg<|"|>}<tool_call|>',
        "<|tool_response>",
        'response:add{value:<|"|>4<|"|>}<tool_response|><|channel>thought\n',
        {"enable_thinking": True},
    ),
    "GLM-4.5": Reply(
        trl("glm4moe"),
        f"\n<think>Use add.</think>\n{_GLM_CALL}",
        "<|observation|>",
        "\n<tool_response>\n4\n</tool_response><|assistant|>",
    ),
    "GLM-4.7": Reply(
        trl("glm4_7"),
        "Use add.</think>" + _GLM_CALL.replace("\n", ""),
        "<|observation|>",
        "<tool_response>4</tool_response><|assistant|><think>",
    ),
    "DeepSeek R1": Reply(
        SHOW_TOOLS + trl("deepseekv3"),
        wide(_DEEPSEEK_CALL % f"function<|tool~sep|>add\n```json\n{ARGUMENTS}\n```"),
        _DEEPSEEK_END,
        wide(f"<|tool~outputs~begin|>{_DEEPSEEK_RESULT}<|tool~outputs~end|>"),
    ),
    "DeepSeek V3.1": Reply(
        SHOW_TOOLS + trl("deepseekv3_v5"),
        wide(_DEEPSEEK_CALL % f"add<|tool~sep|>{ARGUMENTS}"),
        _DEEPSEEK_END,
        wide(_DEEPSEEK_RESULT),
        {"thinking": True},
    ),
    "DeepSeek V4.1": Reply(
        trl("deepseekv4_1_flash"),
        wide(
            'Use add.</think>\n\n<|DSML| calls>\n<|DSML| invoke name="add">\n'
            '<|DSML| parameter name="a" string="false">2</|DSML| parameter>\n'
            '<|DSML| parameter name="unit" string="true">kg</|DSML| parameter>\n</|DSML| invoke>\n</|DSML| calls>'
        ),
        _DEEPSEEK_END,
        wide("<|User|><tool_result>4</tool_result><|Assistant|><think>"),
    ),
    "Llama 3.1": Reply(
        trl("llama3_1"),
        f'{{"name": "add", "parameters": {ARGUMENTS}}}',
        "<|eot_id|>",
        '<|start_header_id|>ipython<|end_header_id|>\n\n"4"<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n',
        reasoning="",
    ),
    "OLMo 3": Reply(
        trl("olmo3_instruct"),
        '<function_calls>add(a=2, unit="kg")</function_calls>',
        "<|im_end|>",
        "\n<|im_start|>environment\n4<|im_end|>\n<|im_start|>assistant\n",
        reasoning="",
    ),
    "MiniMax-M2": Reply(
        MINIMAX,
        'Use add.\n</think>\n\n<minimax:tool_call>\n<invoke name="add">\n<parameter name="a">2</parameter>\n'
        '<parameter name="unit">kg</parameter>\n</invoke>\n</minimax:tool_call>',
        "[e~[",
        "\n]~b]tool\n<response>4</response>[e~[\n]~b]ai\n<think>\n",
    ),
    "Kimi K2": Reply(
        KIMI,
        "<think>Use add.</think><|tool_calls_section_begin|><|tool_call_begin|>functions.add:0"
        f"<|tool_call_argument_begin|>{ARGUMENTS}<|tool_call_end|><|tool_calls_section_end|>",
        "<|im_end|>",
        "<|im_system|>tool<|im_middle|>## Return of functions.add:0\n4<|im_end|><|im_assistant|>assistant<|im_middle|>",
    ),
}
