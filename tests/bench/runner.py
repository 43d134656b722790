"""Runs comparisons in interleaved rounds, and collects the goals and the failures."""

import json
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict

import pytest

from bench.benchmark_case import BenchmarkCase, Sample, measure_case
from bench.environment import BenchmarkEnvironment
from bench.locations import Location
from bench.options import SLOW_PEERS, Options
from bench.results import Goal, Results, format_number


class Runner:
    """`rows` is the lineitem row count for the current scenario."""

    def __init__(self, environment: BenchmarkEnvironment, options: Options) -> None:
        self.environment = environment
        self.options = options
        self.rows = max(options.rows)
        self.goals: list[Goal] = []
        self.failures: list[str] = []

    def is_selected(self, title: str) -> bool:
        return not self.options.only or any(pattern.lower() in title.lower() for pattern in self.options.only)

    def get_round_count(self, tool: str, repeat: int = 1) -> int:
        """Returns the number of rounds for `tool`. Packaged peers are slow enough to need no repeats."""
        options = self.options
        if tool in SLOW_PEERS:
            return min(options.peer_rounds or options.rounds, options.rounds * repeat)
        return options.rounds * repeat

    def compare(
        self, title: str, source: Location, target: Location, cases: Sequence[BenchmarkCase], *, repeat: int = 1
    ) -> Results:
        """Prints and returns the results. `repeat` multiplies the round count, for very short workloads."""
        selected_cases = [case for case in cases if case.tool in self.options.contenders]
        if not selected_cases or not self.options.rounds or not self.is_selected(title):
            return Results({})
        samples: dict[str, list[Sample]] = {case.name: [] for case in selected_cases}
        rounds, started = self.options.rounds * repeat, time.monotonic()
        print(f"\n## {title} ({source} to {target}; rounds: {rounds})\n", flush=True)
        for round_index in range(rounds):
            # Each round starts with a different case, to cancel out drift and ordering effects.
            first_index = round_index % len(selected_cases)
            for case in selected_cases[first_index:] + selected_cases[:first_index]:
                name = case.name
                if name in samples and round_index < self.get_round_count(case.tool, repeat):
                    previous_samples, sample = samples.pop(name), None
                    with self.record_failure(f"{title}: {name}"):
                        sample = measure_case(self.environment, source, target, case)
                    if sample:
                        samples[name] = [*previous_samples, sample]
                        self._record_sample(title, name, round_index, sample)
        results = Results({case.name: samples[case.name] for case in selected_cases if case.name in samples})
        if samples:
            print(results.format_table(), flush=True)
        print(f"with preparation and checks: {time.monotonic() - started:.0f} s", file=sys.stderr)
        return results

    @contextmanager
    def record_failure(self, description: str) -> Iterator[None]:
        """Records an exception in `failures` and suppresses it, so that the remaining benchmarks still run."""
        try:
            yield
        # The harness skips when it cannot install something.
        except (Exception, pytest.skip.Exception) as error:
            print(f"FAILED: {description}", file=sys.stderr)
            traceback.print_exc(limit=-3)
            self.failures.append(f"{description}: {error}".splitlines()[0])

    def check_at_most(self, limit: float, name: str, value: float | None) -> None:
        self._add_goal(Goal(name, value, limit, "at most"))

    def check_at_least(self, limit: float, name: str, value: float | None) -> None:
        self._add_goal(Goal(name, value, limit, "at least"))

    def check_below(self, limit: float, name: str, value: float | None) -> None:
        self._add_goal(Goal(name, value, limit, "under"))

    def check_above(self, limit: float, name: str, value: float | None) -> None:
        self._add_goal(Goal(name, value, limit, "over"))

    def _add_goal(self, goal: Goal) -> None:
        if self.rows == max(self.options.rows) and self.options.rounds:
            self.goals.append(goal)

    def _record_sample(self, title: str, name: str, round_index: int, sample: Sample) -> None:
        wall_time = format_number(sample.figures["wall"])
        load_paths = f" (load_path: {', '.join(sample.load_paths)})" if sample.load_paths else ""
        print(f"round {round_index + 1}, {name}: {wall_time} s{load_paths}", file=sys.stderr)
        if file := self.options.samples:
            with file.open("a") as output:
                print(json.dumps({"comparison": title, "contender": name, **asdict(sample)}), file=output)
