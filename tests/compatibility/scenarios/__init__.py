"""Every kind of load and position. Each scenario has one fixture."""

from compatibility.scenarios import cluster, files, journal, kafka, sql
from compatibility.scenarios.base import Scenario

SCENARIOS: list[Scenario] = [
    sql.Modes(),
    sql.PostgresCursors(),
    sql.LateCommit(),
    sql.TableNames(),
    sql.Rejects(),
    sql.StagedSplits(),
    sql.CancelledRun(),
    sql.MySqlCursors(),
    sql.JdbcCursors(),
    files.LoadedFiles(),
    files.InterruptedArchive(),
    kafka.KafkaOffsets(),
    journal.ClickHouseLoads(),
    journal.InterruptedClickHouseLoads(),
    journal.Exports(),
    journal.InterruptedExports(),
    cluster.ClusterRuns(),
    cluster.FollowingRun(),
]
