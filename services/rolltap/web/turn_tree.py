"""A session's turns as a tree, from each turn's parent."""

from collections import defaultdict

from rolltap.web.store import Row


class TurnTree:
    def __init__(self, turns: list[Row]) -> None:
        """`turns` come in the order of their depth, and then of their time.

        A turn whose parent has no record, or does not come before it, is a root. So the tree has no cycle.
        """
        self.turns: dict[str, Row] = {}
        self._parents: dict[str, str | None] = {}
        self._children: defaultdict[str | None, list[str]] = defaultdict(list)
        for turn in turns:
            name, parent = turn["request_id"], turn["parent_request_id"]
            self._parents[name] = parent if parent in self.turns else None
            self._children[self._parents[name]].append(name)
            self.turns[name] = turn
        self._leaves = {name: name for name in self.turns}
        for name in reversed(self.turns):
            if below := [self._leaves[child] for child in self._children[name]]:
                self._leaves[name] = max(below, key=self._rank)

    def leaf(self, name: str | None) -> str:
        """The deepest turn under this one or, for None, in the session. In a tie, the latest."""
        return self._leaves[name] if name else max(self.turns, key=self._rank)

    def path(self, leaf: str) -> list[Row]:
        found = [leaf]
        while parent := self._parents[found[-1]]:
            found.append(parent)
        return [self.turns[name] for name in reversed(found)]

    def parent(self, name: str) -> Row | None:
        return self.turns.get(self._parents[name] or "")

    def siblings(self, name: str) -> list[Row]:
        """The turns that share this one's parent, itself included."""
        return [self.turns[each] for each in self._children[self._parents[name]]]

    def branches(self) -> list[tuple[Row, Row]]:
        """For each leaf, depth first: the turn at which its path leaves the earlier leaves' paths, and the leaf."""
        found = []
        unseen = [(root, root) for root in reversed(self._children[None])]
        while unseen:
            fork, name = unseen.pop()
            if children := self._children[name]:
                unseen += [*((child, child) for child in reversed(children[1:])), (fork, children[0])]
            else:
                found.append((self.turns[fork], self.turns[name]))
        return found

    def _rank(self, name: str) -> tuple[object, ...]:
        return self.turns[name]["turn"], self.turns[name]["request_time"]
