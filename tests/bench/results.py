"""Medians and ratios of one comparison, and the goals that are evaluated against them."""

import operator
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from bench.benchmark_case import Metric, Sample

_COLUMNS: dict[Metric, str] = {
    "loader_cpu": "Loader CPU s",
    "peak_mb": "Peak MB",
    "jvm_cpu": "JVM CPU s",
    "jvm_mb": "JVM MB",
    "source_cpu": "Source CPU s",
    "target_cpu": "Target CPU s",
    "coordinator_cpu": "Coordinator CPU s",
    "segments_cpu": "Segments CPU s",
}
_DATABASE_METRICS: list[Metric] = ["source_cpu", "target_cpu", "coordinator_cpu", "segments_cpu"]
_COMPARISON_OPERATORS = {"under": operator.lt, "at most": operator.le, "at least": operator.ge, "over": operator.gt}


@dataclass(frozen=True)
class Results:
    """Samples by case name. The getters return None for a case that was excluded or that failed."""

    samples: dict[str, list[Sample]]

    def get_median(self, name: str, metric: Metric = "wall") -> float | None:
        values = self._list_values(name, metric)
        return statistics.median(values) if values else None

    def get_ratio(self, name: str, baseline: str, metric: Metric = "wall") -> float | None:
        """Returns the ratio per row, because a peer may load fewer rows."""
        row_ratio = divide(self._get_row_count(name), self._get_row_count(baseline)) or 1
        return divide(divide(self.get_median(name, metric), row_ratio), self.get_median(baseline, metric))

    def get_rate(self, name: str) -> float | None:
        return divide(self._get_row_count(name), self.get_median(name))

    def get_best_rate(self, name: str) -> float | None:
        """Excludes startup time if it is known, because it inflates the cost per row of a partial load."""
        return max(filter(None, (self.get_rate(name), self.get_median(name, "warm_rate"))), default=None)

    def find_fastest(self, names: Sequence[str]) -> str:
        return max(names, key=lambda name: self.get_best_rate(name) or 0)

    def get_speedup(self, name: str, peer: str) -> float | None:
        """Returns the ratio of the throughput of `name` to that of `peer`. Only the peer's startup time is excluded."""
        return divide(self.get_rate(name), self.get_best_rate(peer))

    def get_database_cpu(self, name: str) -> float:
        return sum(self.get_median(name, metric) or 0 for metric in _DATABASE_METRICS)

    def format_table(self) -> str:
        """Returns a Markdown table, omitting columns that have no values."""
        baseline = next((name for name in self.samples if name == "run"), next(iter(self.samples)))
        header = ["Contender", "Rows", "Wall s", "Min to max", "Rows a second", f"{baseline} is faster by"]
        rows = [[*header, "Rows a second, started", "Faster than that by", *_COLUMNS.values(), "Load path"]]
        for name, samples in self.samples.items():
            wall_times, warm_rate = self._list_values(name, "wall"), self.get_median(name, "warm_rate")
            spread = (
                f"{format_number(min(wall_times))} to {format_number(max(wall_times))}" if len(wall_times) > 1 else "-"
            )
            row = [
                name,
                _format_integer(self._get_row_count(name)),
                format_number(self.get_median(name)),
                spread,
                _format_integer(self.get_rate(name)),
            ]
            row += [
                format_number(self.get_ratio(name, baseline)),
                _format_integer(warm_rate),
                format_number(divide(self.get_rate(baseline), warm_rate)),
            ]
            row += [format_number(self.get_median(name, metric)) for metric in _COLUMNS]
            rows.append([*row, ", ".join(sorted({path for sample in samples for path in sample.load_paths})) or "-"])
        columns = [column for column in zip(*rows, strict=True) if set(column[1:]) != {"-"}]
        # Only the notes give the reason for a fallback to another load path.
        notes = [f"- {name}: {note}" for name, samples in self.samples.items() for note in samples[-1].notes]
        return "\n\n".join(filter(None, [format_markdown(list(zip(*columns, strict=True))), "\n".join(notes)]))

    def _get_row_count(self, name: str) -> int | None:
        return self.samples[name][0].rows if name in self.samples else None

    def _list_values(self, name: str, metric: Metric) -> list[float]:
        return [sample.figures[metric] for sample in self.samples.get(name, []) if metric in sample.figures]


@dataclass(frozen=True)
class Goal:
    name: str
    value: float | None
    limit: float
    bound: str

    def __str__(self) -> str:
        bound = f"{self.bound} {self.limit:g}"
        if self.value is None:
            return f"not measured  {self.name} (goal: {bound})"
        is_met = _COMPARISON_OPERATORS[self.bound](self.value, self.limit)
        return f"{'met' if is_met else 'missed':<14}{self.name}: {format_number(self.value)} (goal: {bound})"


def divide(value: float | None, divisor: float | None) -> float | None:
    return value / divisor if value is not None and divisor else None


def format_number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if value >= 1000 else f"{value:.3g}"


def _format_integer(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}"


def format_markdown(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths, strict=True))} |" for line in lines)
