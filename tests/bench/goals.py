"""Goal checks that several scenarios share."""

from bench.loads import PACKAGED_LOADERS
from bench.results import Results
from bench.runner import Runner


def check_speedup(
    runner: Runner, name: str, results: Results, factor: float, peers: list[str], tool: str = "run"
) -> None:
    """Checks that the throughput of `tool` is at least `factor` times that of the fastest of `peers`."""
    peer = results.find_fastest(peers)
    baseline = f"{peer}'s" if len(peers) == 1 else f"the fastest peer's{_format_peer_suffix(peer, results)}"
    runner.check_at_least(
        factor, f"{name}: rows a second, as a multiple of {baseline}", results.get_speedup(tool, peer)
    )


def check_speed_without_extension(runner: Runner, name: str, results: Results) -> None:
    check_speedup(runner, f"{name}, without the extension", results, 1, PACKAGED_LOADERS, "plain")


def check_faster_than_pipe(runner: Runner, name: str, results: Results) -> None:
    runner.check_above(1, f"{name}: rows a second, as a multiple of the pipe's", results.get_speedup("run", "psql"))


def check_loader_cpu(runner: Runner, name: str, results: Results, max_ratio: float) -> None:
    peer = results.find_fastest(PACKAGED_LOADERS)
    cpu_ratio = results.get_ratio("run", peer, "loader_cpu")
    runner.check_at_most(
        max_ratio,
        f"{name}: loader CPU, as a share of the fastest peer's{_format_peer_suffix(peer, results)}",
        cpu_ratio,
    )


def check_peak_memory(runner: Runner, name: str, results: Results, megabytes: int) -> None:
    runner.check_below(megabytes, f"{name}: peak memory in MB", results.get_median("run", "peak_mb"))


def _format_peer_suffix(peer: str, results: Results) -> str:
    return f" ({peer})" if peer in results.samples else ""
