"""Refuses a turn that would break its session's rules or limits."""

from rolltap._wire.chunks import LENGTH
from rolltap._wire.errors import error
from rolltap.router.config import RouterConfig
from rolltap.router.request import Request
from rolltap.router.sessions import settings
from rolltap.router.sessions.tree import Tree, TurnNode


def check_fit(config: RouterConfig, request: Request, parent: TurnNode | None, added_tokens: int, tree: Tree) -> None:
    """Runs before sampling, and again just before the turn is stored, since other turns may be stored in between."""
    _check_place(config, tree, parent)
    settings.check_fixed(tree, request)
    for count, limit, unit in (
        (len(tree.turns) + request.n, config.max_session_turns, "turns"),
        (tree.token_count + added_tokens, config.max_session_tokens, "tokens"),
    ):
        if count > limit:
            raise error("SESSION_FULL", f"the session may have {limit} {unit} (--max-session-{unit}), not {count}")


def _check_place(config: RouterConfig, tree: Tree, parent: TurnNode | None) -> None:
    if config.history == "linear" and tree.exchanges:
        # The new turn must replace the last turn, or continue the last turn or one of its siblings.
        places = [parent.stored.request_id, parent.exchange.stored.parent_request_id] if parent else [""]
        if tree.exchanges[-1].stored.parent_request_id not in places:
            problem = "they neither continue nor retry the last turn, and the router has --history linear"
            raise error("HISTORY_DIVERGED", f"messages: {problem}", field="messages")
    if parent and parent.stored.finish_reason == LENGTH and not tree.stored.settings.extend_after_length:
        field = f"messages[{parent.exchange.stored.message_count}]"
        advice = "retry it, or create the session with extend_after_length"
        raise error("TURN_CUT_OFF", f"{field}: this turn was cut by length; {advice}", field=field)
