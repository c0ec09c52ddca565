"""Text that follows other text gets no space of its own, whichever way a tokenizer adds one at the start."""

import string

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rolltap.router.chat.conversation import Conversation
from rolltap.router.chat.families.registry import load_family
from rolltap.router.chat.joins import Joiner
from rolltap.v1.chat_pb2 import Message
from tests.support.models import tiny_tokenizer

KINDS = ["first", "always", "never", "normalizer", "words", "byte level"]


def spacing_tokenizer(kind):
    if kind == "byte level":
        backend = tiny_tokenizer().backend_tokenizer
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
        return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    merges = [("▁", letter) for letter in "4u|"]
    names = ["▁", "\n", *string.ascii_letters, *string.digits, *string.punctuation, *map("".join, merges)]
    backend = Tokenizer(models.BPE({name: place for place, name in enumerate(names)}, merges))
    backend.decoder = decoders.Metaspace()
    if kind == "normalizer":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    elif kind == "words":
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=kind)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def spelled(tokenizer, token_ids):
    return "".join(tokenizer.convert_ids_to_tokens(token_ids.tolist())).replace("▁", " ").replace("Ġ", " ")


@pytest.mark.parametrize("kind", KINDS)
def test_scored_tokens_spell_the_completion(canned, connect, tmp_path, kind):
    tokenizer = spacing_tokenizer(kind)
    tokenizer.save_pretrained(tmp_path)
    worker = canned(str(tmp_path), vocab_size=len(tokenizer), score=True)
    worker.script = lambda submission, _: list(memoryview(submission.scored_token_ids.data).cast("i"))
    completions = ["4", " 4", "  4 or 5 ", "4</s>4"]
    rollouts = connect(worker).score(["2+2="] * len(completions), completions)
    assert [spelled(tokenizer, rollout.token_ids) for rollout in rollouts] == completions
    assert rollouts[0].prompt_token_ids.tolist() == tokenizer.encode("2+2=")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("closer", ["</s>", "|", "|</s>"])
def test_a_prompt_and_its_join_are_the_tokens_of_the_whole_conversation(kind, closer):
    tokenizer = spacing_tokenizer(kind)
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}" + closer + "{% endfor %}"
    template = load_family(tokenizer).template
    said = [
        Message(role="user", content="Hi"),
        Message(role="assistant", content="Z"),
        Message(role="user", content="4"),
    ]
    first = template.tokens.encode(template.render(Conversation(said[:1])))
    assert first.tolist() == tokenizer.encode(f"user: Hi{closer}")

    sampled = tokenizer.encode(f"user: Hi{closer}assistant: Z")
    _, join = Joiner(template).join(Conversation(said), 1, sampled[-1], "")
    assert sampled + join.tolist() == tokenizer.encode(f"user: Hi{closer}assistant: Z{closer}user: 4{closer}")


@pytest.mark.parametrize("kind", KINDS)
def test_an_escaped_marker_gains_no_space(kind):
    tokenizer = spacing_tokenizer(kind)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    template = load_family(tokenizer).template
    token_ids = template.tokens.encode(template.render(Conversation([Message(role="user", content="</s>4</s>4")])))
    assert token_ids.tolist().count(tokenizer.eos_token_id) == 1
    assert spelled(tokenizer, token_ids) == " " * (kind != "never") + "</s>4</s>4</s>"
