"""Refuses a turn that would break its session's rules or limits."""

from rolltap._wire.chunks import LENGTH
from rolltap._wire.errors import error, invalid
from rolltap._wire.output_arrays import readout_shapes
from rolltap._wire.readouts import MAX_READOUTS
from rolltap.router.config import RouterConfig
from rolltap.router.request import Request
from rolltap.router.sessions import settings
from rolltap.router.sessions.tree import Tree, TurnNode


def check_fit(config: RouterConfig, request: Request, parent: TurnNode | None, added_tokens: int, tree: Tree) -> None:
    """Runs before sampling, and again just before the turn is stored, since other turns may be stored in between."""
    _check_place(config, tree, parent)
    settings.check_fixed(tree, request)
    if request.outputs.readouts:
        _check_readouts(tree, request)
    for count, limit, unit in (
        (len(tree.turns) + request.n, config.max_session_turns, "turns"),
        (tree.token_count + added_tokens, config.max_session_tokens, "tokens"),
    ):
        if count > limit:
            raise error("SESSION_FULL", f"the session may have {limit} {unit} (--max-session-{unit}), not {count}")


def _check_readouts(tree: Tree, request: Request) -> None:
    """A sample has one array for each name that any of its turns has."""
    shapes = readout_shapes(request.outputs)
    if len(shapes.keys() | tree.readout_shapes.keys()) > MAX_READOUTS:
        raise invalid("outputs.readouts", f"a session's turns may have {MAX_READOUTS} names in all")
    for name, shape in shapes.items():
        if (earlier := tree.readout_shapes.get(name, shape)) != shape:
            problem = f"{name!r} has rows of {list(shape)}, and in an earlier turn of {list(earlier)}"
            raise invalid("outputs.readouts", f"{problem}; give it another name")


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
