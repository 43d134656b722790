"""Static analysis of a job file, without a cluster. Only the cluster validates the job."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, ClassVar

import yaml

from tailrace_airflow.errors import InvalidRequestError
from tailrace_airflow.names import NameIndex, Pattern, QualifiedName

Entry = Mapping[str, Any]

_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _StringLoader(_SafeLoader):
    """Parses scalars such as `on`, `010` and `2027-01-01` as strings."""

    yaml_implicit_resolvers: ClassVar[dict[str, Any]] = {
        first_character: [(tag, regex) for tag, regex in resolvers if tag.endswith((":null", ":merge"))]
        for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


@dataclass(frozen=True)
class Table:
    source_name: QualifiedName | None
    into: QualifiedName
    target: str
    needs: tuple[str, ...] = ()

    @classmethod
    def from_resolved_entry(cls, entry: Entry) -> "Table":
        """Creates a table from an entry that `TailraceHook.resolve` returned."""
        source_name = Pattern(entry["from"]).name if "from" in entry else None
        return cls(source_name, Pattern(entry["into"]).name, entry["target"], _parse_names(entry.get("needs")))


def build_name_index(tables: Sequence[Table]) -> NameIndex:
    return NameIndex(filter(None, (table.source_name, table.into)) for table in tables)


def collect_tags(entries: Sequence[Entry]) -> list[str]:
    return sorted({tag for entry in entries for tag in _parse_names(entry.get("tags"))})


class Job:
    def __init__(self, text: str) -> None:
        self.text = text
        try:
            self._document = _parse_mapping(yaml.load(text, _StringLoader))
            defaults = {key: self._document[key] for key in ("source", "target") if key in self._document}
            self._defaults = defaults | _parse_mapping(self._document.get("defaults", {}))
            self._entries = [self._defaults | _parse_mapping(entry) for entry in self._document.get("tables", [])]
            self._tables_from = _parse_mapping(self._document.get("tables_from", {}))
        except (yaml.YAMLError, ValueError):
            self._document = {}
            self._defaults = {}
            self._entries = []
            self._tables_from = {}

    @staticmethod
    def read(path: Path) -> "Job":
        try:
            return _parse_job(path.read_bytes().decode())
        except OSError as error:
            raise InvalidRequestError(f"cannot read {path}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise InvalidRequestError(
                f"cannot read {path}: it is not UTF-8 text; save it with the UTF-8 encoding"
            ) from None

    @property
    def is_kafka(self) -> bool:
        return "topic" in self._document

    @property
    def is_capture(self) -> bool:
        return "capture" in self._document

    @property
    def target(self) -> str:
        return str(self._defaults.get("target"))

    @property
    def has_one_target(self) -> bool:
        return not self._tables_from and {str(entry.get("target")) for entry in self._entries} == {self.target}

    @property
    def has_urls(self) -> bool:
        if not self._document:
            return re.search(r"://\S*@", self.text) is not None
        sections = [self._document, self._defaults, self._tables_from, *self._entries]
        connections = (str(section.get(key)) for section in sections for key in ("source", "target", "connection"))
        return any(re.search("[:=$]", connection) for connection in connections)

    @property
    def tags(self) -> list[str] | None:
        """The tags of the active entries, or None if the cluster must resolve them."""
        raw_entries = [self._raw_entry] if self._raw_entry else []
        return collect_tags(self._active_entries + raw_entries) if self._document and not self._tables_from else None

    @cached_property
    def tables(self) -> list[Table] | None:
        """The active tables, or None if the job is invalid or the cluster must resolve them, as with wildcards."""
        if self._tables_from or self.has_urls:
            return None
        try:
            if self.is_kafka:
                return self._parse_kafka_tables() or None
            return [_parse_table(entry) for entry in self._active_entries] or None
        except (KeyError, ValueError):
            return None

    @property
    def _active_entries(self) -> list[dict[str, Any]]:
        return [entry for entry in self._entries if _is_active(entry)]

    @property
    def _raw_entry(self) -> dict[str, Any] | None:
        raw = self._document.get("raw")
        entry = _parse_mapping(raw) if isinstance(raw, dict) else {"into": raw}
        return entry if raw and _is_active(entry) else None

    def _parse_kafka_tables(self) -> list[Table]:
        entries = self._active_entries + ([self._raw_entry] if self._raw_entry else [])
        return [Table(None, _render_target_name(str(entry["into"]), {}), self._defaults["target"]) for entry in entries]


# Cached, because every task of a DAG reads the same job file.
_parse_job = lru_cache(maxsize=16)(Job)


def _parse_mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict) or not isinstance(value.get("tables") or [], list):
        raise ValueError("expected a mapping in which `tables`, if present, is a list")
    return {key: item for key, item in value.items() if item is not None}


def _parse_names(value: Any) -> tuple[str, ...]:
    return tuple(map(str, value)) if isinstance(value, list) else () if value is None else (str(value),)


def _is_active(entry: Entry) -> bool:
    return str(entry.get("active")).lower() not in ("false", "no", "n", "off")


def _parse_table(entry: Entry) -> Table:
    source_name = None
    values = {"source": entry["source"]}
    if "from" in entry:
        pattern = Pattern(str(entry["from"]))
        if pattern.has_wildcard or "{" in entry["from"]:
            raise ValueError(f"`from` contains a wildcard or a parameter: {entry['from']}")
        source_name = pattern.name
        values |= {"table": source_name.table} | ({"schema": source_name.schema} if source_name.schema else {})
    into = source_name if source_name and "into" not in entry else _render_target_name(str(entry["into"]), values)
    needs = _parse_names(entry.get("needs"))
    for dependency in needs:
        # Raises ValueError if the pattern is invalid.
        Pattern(dependency)
    return Table(source_name, into, str(entry["target"]), needs)


def _render_target_name(template: str, values: Mapping[str, Any]) -> QualifiedName:
    def render_part(part: str) -> str:
        rendered = re.sub(r"\{(\w+)\}", lambda match: str(values[match[1]]), part)
        if "{" in rendered:
            raise ValueError(f"`into` contains a parameter: {template}")
        return rendered

    name = Pattern(template).name
    return QualifiedName(name.schema and render_part(name.schema), render_part(name.table))
