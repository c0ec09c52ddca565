"""Refuses to use a session with a different tokenizer, under which its stored token ids would mean other text."""

from rolltap._wire.errors import error
from rolltap.router.model.vocabulary import Vocabulary
from rolltap.router.sessions.part_codec import load_part
from rolltap.router.sessions.tree import Tree
from rolltap.router.store.base import Store


async def check_tokenizer(store: Store, tree: Tree, vocabulary: Vocabulary) -> None:
    if not tree.tokenizer_digest and await _spells_first_reply(store, tree, vocabulary):
        tree.tokenizer_digest = vocabulary.digest
    if tree.tokenizer_digest != vocabulary.digest:
        model = repr(tree.stored.model) if tree.stored.model else "the model that it was made for"
        advice = f"send its calls to a router of {model}, or create a new session"
        raise error("OTHER_TOKENIZER", f"session {tree.id} was made with another tokenizer: {advice}")


async def _spells_first_reply(store: Store, tree: Tree, vocabulary: Vocabulary) -> bool:
    """Whether this tokenizer decodes the session's first reply to its stored text.

    This is the only test for a session of format 1, which has no tokenizer digest.
    """
    turn = next(iter(tree.turns.values()), None)
    if turn is None:
        return True
    if turn.token_ids.max() >= vocabulary.size:
        return False
    _, stored = await load_part(store, tree.id, turn.stored.request_id)
    shown = frozenset(name for name in vocabulary.special_ids if name in stored.text)
    return vocabulary.decoder(shown).decode(turn.token_ids.tolist(), last=True).startswith(stored.text)
