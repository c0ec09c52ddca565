"""Writes a grammar in the Lark syntax of llguidance, which rolltap's worker applies."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby

from llguidance import LLMatcher, regex_to_lark

from rolltap.router.grammar.nodes import Bare, Chain, Json, Maybe, Node, OneOf, Regex, Text

# Without this, llguidance allows only the tokenizer's own spelling of a fixed text, and needs the tokenizer for that.
_HEADER = '%llguidance {"no_forcing": true}'
# llguidance cannot bound whitespace between any two parts of a value, so it is allowed only after a comma or colon.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ANY = "/(?s:.*)/"


def to_lark(node: Node, special_ids: Mapping[str, int]) -> str:
    writer = _Writer(special_ids)
    start = writer.expression(node)
    return "\n".join([_HEADER, f"start: {start}", *writer.rules])


def problem(lark: str) -> str:
    """Returns why llguidance cannot apply a grammar, or an empty string. It blocks, and releases the GIL."""
    failed, messages = LLMatcher.validate_grammar_with_warnings(lark)
    if not failed:
        return ""
    # The message starts with a place in the Lark text, and ends with an excerpt of it. The caller never saw that text.
    cause = re.split(r"\n +\d+ \| ", messages[0])[0]
    return " ".join(re.sub(r"^at \d+\(\d+\): ", "", cause).split())[-1000:]


class _Writer:
    def __init__(self, special_ids: Mapping[str, int]) -> None:
        self.rules: list[str] = []
        self._special_ids = special_ids
        self._names: dict[Node, str] = {}  # a node that is used twice is written once
        self._pieces: dict[str, list[str | int]] = {}

    def expression(self, node: Node) -> str:
        if isinstance(node, str | Text):
            return self._chain([node])
        if node not in self._names:
            body = self._body(node)
            self._names[node] = f"r{len(self.rules)}"
            self.rules.append(f"{self._names[node]}: {body}")
        return self._names[node]

    def _body(self, node: Regex | Json | Bare | Chain | OneOf | Maybe) -> str:
        match node:
            case Regex(pattern):
                return _regex(pattern)
            case Json(schema, lenient):
                return "%json " + json.dumps({**schema, "x-guidance": {**_JSON_STYLE, "lenient": lenient}})
            case Chain(parts):
                return self._chain(parts)
            case OneOf(options):
                return " | ".join(map(self.expression, options))
            case Maybe(part, repeats):
                return f"({self.expression(part)}){'*' if repeats else '?'}"
        return self._bare(node)

    def _bare(self, node: Bare) -> str:
        """The string and the start of its closer are one lexeme, since the lexer never goes back to end the string."""
        excluded = " | ".join(map(_literal, node.excluded))
        string = " & ".join(
            [*(map(_regex, node.patterns) if node.patterns else [_ANY]), f"~({_ANY} ({excluded}) {_ANY})"]
        )
        first, *rest = self._split(node.closer)
        name = f"T{len(self.rules)}"
        self.rules.append(f"{name}: ({string}) {_literal(str(first))}")
        return " ".join([name, *map(_piece, filter(lambda piece: piece != "", rest))])

    def _chain(self, parts: Iterable[Node]) -> str:
        """Neighbouring texts become one literal, for the same reason."""
        words = []
        for is_text, run in groupby(self._flattened(parts), lambda piece: isinstance(piece, str)):
            if not is_text:
                words += [_piece(piece) if isinstance(piece, int) else self.expression(piece) for piece in run]
            elif text := "".join(map(str, run)):
                words.append(_literal(text))
        return " ".join(words) or '""'

    def _flattened(self, parts: Iterable[Node]) -> Iterator[Node | int]:
        for part in parts:
            if isinstance(part, str):
                yield from self._split(part)
            else:
                yield part.text if isinstance(part, Text) else part

    def _split(self, markup: str) -> list[str | int]:
        """Returns texts, which may be empty, with the id of a special token between each two."""
        if markup not in self._pieces:
            names = sorted((name for name in self._special_ids if name in markup), key=len, reverse=True)
            pieces = re.split(f"({'|'.join(map(re.escape, names))})", markup) if names else [markup]
            self._pieces[markup] = [self._special_ids[piece] if at % 2 else piece for at, piece in enumerate(pieces)]
        return self._pieces[markup]


def _piece(piece: str | int) -> str:
    return f"<[{piece}]>" if isinstance(piece, int) else _literal(piece)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, use_ascii='d')}/"  # or \d would allow the digits of every script
