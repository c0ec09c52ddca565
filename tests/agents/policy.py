"""A tiny Qwen3 that has learnt a few replies by heart, whatever an agent puts at the top of its prompt.

The trained layers have a short sliding window, so they see only the end of the question or of the tool's result. After
each, the model prefers one reply and knows some others, which only a constraint brings out. A last, untrained layer
attends to the whole prompt, so that every token of it moves the logprobs.
"""

from importlib.metadata import distribution

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.agents.task import CODE_QUESTION, QUESTION, add
from tests.support.models import SPECIAL_TOKENS, spell
from tests.support.templates import template_path

WINDOW, TRAINED_LAYERS, STEPS = 12, 2, 200
END = "<|im_end|>"
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>{END}'


# Each thought is spelt as the tokenizer never would, so ids that were rebuilt from text would differ.
PLAN, CODE_PLAN, CONCLUSION, CODE_CONCLUSION = (
    f"<think>\n{thought}\n</think>\n\n" for thought in ("t¦h¦e tool", "t¦h¦e code", "t¦h¦e sum", "t¦h¦e end")
)
ADD = PLAN + call("add", '{"a": 20, "b": 22}')
PROSE = CONCLUSION + f"There are 42 apples.{END}"
JSON = CONCLUSION + f'{{"total": 42}}{END}'
CALL_ANSWER, CALL_FINAL_RESULT = (CONCLUSION + call(name, '{"total": 42}') for name in ("Answer", "final_result"))
CODE_ADD = CODE_PLAN + "<code>\nadd(a=20, b=22)\n</code>"
# If this began with "<", a required call would begin with that token too.
CODE_ANSWER = CODE_CONCLUSION + "Done.\n<code>\nfinal_answer(42)\n</code>"
JSON_CODE_ADD = CODE_PLAN + f'{{"thought": "Add.", "code": "add(a=20, b=22)"}}{END}'
JSON_CODE_ANSWER = CODE_CONCLUSION + f'{{"thought": "Done.", "code": "final_answer(42)"}}{END}'
CALL_FINAL_ANSWER = CODE_CONCLUSION + call("final_answer", '{"answer": 42}')

# The end of a user's turn, and the replies to it. The model prefers the first, and then the second.
LESSONS = {
    QUESTION: [ADD],
    f"{add(20, 22)}\n</tool_response>": [PROSE, JSON, CALL_ANSWER, CALL_FINAL_RESULT],
    CODE_QUESTION: [CODE_ADD, JSON_CODE_ADD],
    add(20, 22): [CODE_ANSWER, JSON_CODE_ANSWER, CALL_FINAL_ANSWER],
}
PREFERENCES = [12.0, 5.0, 1.0, 1.0]  # the weight of the token at which the replies part


def make_tokenizer():
    """It learns its tokens from smolagents' long prompts, which keeps those short."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=1000, special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    prompts = sorted(distribution("smolagents").locate_file("smolagents/prompts").glob("*.yaml"))
    backend.train_from_iterator([path.read_text() for path in prompts], trainer)
    template = template_path("qwen3").read_text()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END, chat_template=template)
    tokenizer.add_tokens(MARKERS)
    return tokenizer


def save_policy(folder):
    tokenizer = make_tokenizer()
    config = AutoConfig.for_model(
        "qwen3",
        vocab_size=len(tokenizer),
        eos_token_id=tokenizer.eos_token_id,
        hidden_size=48,
        intermediate_size=96,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=16,
        num_hidden_layers=TRAINED_LAYERS + 1,
        layer_types=["sliding_attention"] * TRAINED_LAYERS + ["full_attention"],
        use_sliding_window=True,
        sliding_window=WINDOW,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    untrained = model.model.layers.pop(TRAINED_LAYERS)
    _train(model, *_batch(tokenizer))
    model.model.layers.append(untrained)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def _batch(tokenizer):
    """Returns a row of ids for each reply, and the weight of each id in the loss."""
    seen, rows, weights = TRAINED_LAYERS * (WINDOW - 1) + 1, [], []
    for cue, replies in LESSONS.items():
        context = spell(tokenizer, f"{cue}{END}\n<|im_start|>assistant\n")
        assert len(context) > seen, f"the model would see what comes before {cue!r}"
        spelt = [spell(tokenizer, reply) for reply in replies]
        fork = next((at for at, ids in enumerate(zip(*spelt, strict=False)) if len({*ids}) > 1), None)
        for ids, preference in zip(spelt, PREFERENCES, strict=False):
            rows.append(torch.tensor(context[-seen:] + ids))
            weights.append(torch.tensor([0.0] * seen + [preference if at == fork else 1.0 for at in range(len(ids))]))
    return (torch.nn.utils.rnn.pad_sequence(each, batch_first=True) for each in (rows, weights))


def _train(model, ids, weights):
    """Label smoothing keeps the logprobs away from 0, where any two would be close."""
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, STEPS)
    taught = weights[:, 1:] > 0
    for _ in range(STEPS):
        logits = model.lm_head(model.model(ids[:, :-1], use_cache=False).last_hidden_state[taught])
        losses = torch.nn.functional.cross_entropy(logits, ids[:, 1:][taught], reduction="none", label_smoothing=0.1)
        optimizer.zero_grad()
        (losses * weights[:, 1:][taught]).mean().backward()
        optimizer.step()
        schedule.step()
