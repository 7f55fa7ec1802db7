"""Strongly connected components, by Tarjan's method without recursion."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

_N = TypeVar("_N", bound=Hashable)


def components(nodes: Iterable[_N], successors: Callable[[_N], Iterable[_N]]) -> Iterator[set[_N]]:
    """Each component is yielded after all the components that it leads to."""
    number: dict[_N, int] = {}
    low: dict[_N, int] = {}
    unassigned: list[_N] = []
    path: list[tuple[_N, Iterator[_N]]] = []

    def enter(node: _N) -> None:
        number[node] = low[node] = len(number)
        unassigned.append(node)
        path.append((node, iter(successors(node))))

    for start in nodes:
        if start not in number:
            enter(start)
        while path:
            node, rest = path[-1]
            for successor in rest:
                if successor not in number:
                    enter(successor)
                    break
                if successor in low:
                    low[node] = min(low[node], number[successor])
            else:
                path.pop()
                if low[node] < number[node]:
                    low[path[-1][0]] = min(low[path[-1][0]], low[node])
                    continue
                found: set[_N] = set()
                while node not in found:
                    found.add(unassigned[-1])
                    del low[unassigned.pop()]
                yield found
