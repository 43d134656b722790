"""Partitions a job's tables into tasks, so that each table is loaded once and after the tables in its `needs`.

A task selects its tables by target name. That name may also match other tables: a second entry with the same target,
or an entry whose source has that name. Such tables share a task. Within a task, the cluster enforces `needs`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from tailrace_airflow.job import Table, build_name_index


@dataclass(frozen=True)
class TableGroup:
    """The tables of one task. `dependencies` holds the indexes of the groups that must be loaded first."""

    table_names: list[str]
    dependencies: set[int]


class _DisjointSets:
    """A union-find structure over table indexes, in which each set becomes one group."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self._table_names = [str(table.into) for table in tables]
        self._parents = list(range(len(tables)))
        name_index = build_name_index(tables)
        self.dependency_edges = [
            (index, dependency)
            for index, table in enumerate(tables)
            for pattern in table.needs
            for dependency in name_index.find_matches(pattern)
        ]
        for name in set(self._table_names):
            self.merge_sets(name_index.find_matches(name))

    def find_root(self, index: int) -> int:
        while self._parents[index] != index:
            self._parents[index] = self._parents[self._parents[index]]
            index = self._parents[index]
        return index

    def merge_sets(self, indexes: Iterable[int]) -> None:
        roots = {self.find_root(index) for index in indexes}
        new_root = min(roots)
        for root in roots:
            self._parents[root] = new_root

    def build_graph(self) -> dict[int, set[int]]:
        """Maps the root of each set to the roots of the sets that it depends on."""
        graph: dict[int, set[int]] = {self.find_root(index): set() for index in range(len(self._table_names))}
        for index, dependency in self.dependency_edges:
            graph[self.find_root(index)].add(self.find_root(dependency))
        return {root: dependencies - {root} for root, dependencies in graph.items()}

    def build_groups(self) -> list[TableGroup]:
        graph = self.build_graph()
        group_indexes = {root: group_index for group_index, root in enumerate(graph)}
        names_by_root: dict[int, set[str]] = {root: set() for root in graph}
        for index, name in enumerate(self._table_names):
            names_by_root[self.find_root(index)].add(name)
        return [
            TableGroup(sorted(names_by_root[root]), {group_indexes[dependency] for dependency in dependencies})
            for root, dependencies in graph.items()
        ]


def build_ordered_groups(tables: Sequence[Table]) -> list[TableGroup]:
    """Groups tables for tasks that can depend on each other. Groups that form a dependency cycle are merged."""
    sets = _DisjointSets(tables)
    while True:
        try:
            TopologicalSorter(sets.build_graph()).prepare()
            return sets.build_groups()
        except CycleError as error:
            sets.merge_sets(error.args[1])


def build_independent_groups(tables: Sequence[Table], max_groups: int) -> list[list[str]]:
    """Returns the table names for at most `max_groups` mapped tasks, which cannot depend on each other."""
    sets = _DisjointSets(tables)
    for edge in sets.dependency_edges:
        sets.merge_sets(edge)
    groups = sets.build_groups()
    return [
        [name for group in groups[index::max_groups] for name in group.table_names]
        for index in range(min(max_groups, len(groups)))
    ]
