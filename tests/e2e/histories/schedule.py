"""Chooses, from a seed, the operations that precede each run."""

from dataclasses import dataclass
from random import Random

from e2e.histories.configuration import CaptureMode, Configuration
from e2e.histories.operations import Operation, columns, job, rows, tables, transactions

RUN_COUNT = 6

ROW_WEIGHTS: dict[Operation, int] = {
    rows.insert_rows: 3,
    rows.insert_backdated_row: 2,
    rows.insert_row_with_null_cursor: 2,
    rows.insert_identical_row: 2,
    rows.insert_deleted_key: 1,
    rows.update_row: 3,
    rows.update_without_cursor: 3,
    rows.update_to_backdated_cursor: 1,
    rows.update_to_null_cursor: 1,
    rows.change_row_key: 2,
    rows.change_day: 2,
    rows.delete_row: 2,
    rows.delete_newest_row: 1,
}
DEFINITION_WEIGHTS: dict[Operation, int] = {
    columns.add_empty_column: 2,
    columns.add_column_with_default: 2,
    columns.drop_column: 2,
    columns.drop_and_add_column: 2,
    columns.retype_column: 3,
    columns.rename_column: 1,
    columns.exchange_column_names: 1,
    tables.vacuum_table: 2,
    tables.truncate_and_refill: 2,
    tables.fill_and_swap_replacement: 1,
    tables.fill_replacement: 2,
    job.toggle_qualified_name: 2,
    job.rename_relation: 2,
    job.toggle_query: 2,
    job.change_select: 2,
    job.change_where: 2,
}
PARTITION_WEIGHTS: dict[Operation, int] = {tables.fill_partition: 8, tables.detach_partition: 5}
VIEW_WEIGHTS: dict[Operation, int] = {tables.redefine_view: 3}
CAPTURE_ROW_WEIGHTS: dict[Operation, int] = {
    rows.insert_rows: 3,
    rows.insert_deleted_key: 3,
    rows.update_row: 3,
    rows.update_without_cursor: 1,
    rows.update_document: 2,
    rows.update_status: 3,
    rows.change_row_key: 3,
    rows.exchange_row_keys: 1,
    rows.delete_row: 2,
    rows.delete_newest_row: 1,
    transactions.write_in_transaction: 5,
}
# Added to `DEFINITION_WEIGHTS`. A capture refuses queries and expressions.
_CAPTURE_DEFINITION_WEIGHTS: dict[Operation, int] = {
    job.toggle_query: 0,
    job.change_select: 0,
    job.change_column_list: 2,
    tables.truncate_and_refill: 5,
    tables.change_replica_identity: 3,
}
_MARIADB_DEFINITION_WEIGHTS: dict[Operation, int] = {
    columns.retype_column: 0,
    columns.modify_column_type: 2,
    tables.vacuum_table: 0,
    tables.optimize_table: 2,
    tables.change_replica_identity: 0,
    # A table has no oid, so under another name it is another source.
    job.rename_relation: 0,
}
# A capture's snapshot waits for every open transaction of the server, and the histories share one. They therefore have
# their late transactions open during this run only, before which no history changes a definition.
_CAPTURE_LATE_RUN_INDEX = 3
# The value opens the next interval, so that a run comes between the two operations.
FOLLOW_UPS: dict[Operation, Operation] = {
    tables.fill_replacement: tables.swap_replacement,
    tables.fill_partition: tables.attach_partition,
    tables.detach_partition: tables.attach_partition,
}


@dataclass(frozen=True)
class ScheduledOperation:
    operation: Operation
    # Its own seed, so that any operation can be removed to minimise a failing schedule.
    seed: int

    @property
    def changes_definition(self) -> bool:
        return self.operation in (*DEFINITION_WEIGHTS, *VIEW_WEIGHTS, tables.swap_replacement)


@dataclass(frozen=True)
class Schedule:
    seed: int
    configuration: Configuration
    # For each run, the operations since the previous one.
    intervals: list[list[ScheduledOperation]]

    @classmethod
    def generate(cls, seed: int) -> Schedule:
        random = Random(seed)
        return cls._generate_intervals(seed, Configuration.generate(random), random)

    @classmethod
    def generate_capture(cls, seed: int, *, is_mariadb: bool = False) -> Schedule:
        """Consecutive seeds cycle through the modes."""
        random = Random(seed)
        capture_mode = list(CaptureMode)[seed % len(CaptureMode)]
        configuration = Configuration.generate(random).convert_to_capture(capture_mode, is_mariadb=is_mariadb)
        return cls._generate_intervals(seed, configuration, random)

    @classmethod
    def _generate_intervals(cls, seed: int, configuration: Configuration, random: Random) -> Schedule:
        choose_intervals = _choose_capture_intervals if configuration.capture_mode else _choose_intervals
        intervals = [
            [ScheduledOperation(operation, random.getrandbits(32)) for operation in interval]
            for interval in choose_intervals(configuration, random)
        ]
        return cls(seed, configuration, intervals)


def build_definition_weights(configuration: Configuration) -> dict[Operation, int]:
    return (
        DEFINITION_WEIGHTS
        | (PARTITION_WEIGHTS if configuration.is_partitioned else {})
        | (VIEW_WEIGHTS if configuration.is_view else {})
        | (_CAPTURE_DEFINITION_WEIGHTS if configuration.capture_mode else {})
        | (_MARIADB_DEFINITION_WEIGHTS if configuration.is_mariadb else {})
    )


def _choose_intervals(configuration: Configuration, random: Random) -> list[list[Operation]]:
    definition_weights = build_definition_weights(configuration)
    has_late_commits = random.random() < 0.4
    intervals: list[list[Operation]] = []
    follow_ups: list[Operation] = []
    is_transaction_open = False
    for index in range(RUN_COUNT):
        operations = _choose_operations(random, ROW_WEIGHTS, random.choice([0, 1, 2, 2, 3, 4]))
        if is_transaction_open and random.random() < 0.3:
            # The transaction stays open across another run. DDL would wait for its locks.
            intervals.append(operations)
            continue
        # No repeats, since the second edit could undo the first unseen.
        definition_count = random.choice([0, 0, 1, 1, 1, 2]) if index else 0
        operations += dict.fromkeys(_choose_operations(random, definition_weights, definition_count))
        random.shuffle(operations)

        interval: list[Operation] = [] if index else [rows.insert_initial_rows]
        if is_transaction_open:
            interval.append(transactions.end_late_transaction)
        interval += follow_ups + operations
        follow_ups = [FOLLOW_UPS[operation] for operation in operations if operation in FOLLOW_UPS]
        if tables.detach_partition in operations and random.random() < 0.5:
            follow_ups.remove(tables.attach_partition)
        is_transaction_open = has_late_commits and index < RUN_COUNT - 1 and random.random() < 0.5
        if is_transaction_open:
            interval.append(transactions.begin_late_transaction)
        intervals.append(interval)
    return intervals


def _choose_capture_intervals(configuration: Configuration, random: Random) -> list[list[Operation]]:
    definition_weights = build_definition_weights(configuration)
    intervals: list[list[Operation]] = [[rows.insert_initial_rows, tables.set_required_replica_identity]]
    follow_ups: list[Operation] = []
    for index in range(1, RUN_COUNT):
        operations = _choose_operations(random, CAPTURE_ROW_WEIGHTS, random.choice([0, 2, 3, 4, 6, 8]))
        if index != _CAPTURE_LATE_RUN_INDEX:
            operations += dict.fromkeys(_choose_operations(random, definition_weights, random.choice([0, 0, 1, 1, 2])))
            random.shuffle(operations)
            intervals.append([*follow_ups, *operations, tables.set_required_replica_identity])
            follow_ups = [FOLLOW_UPS[operation] for operation in operations if operation in FOLLOW_UPS]
        elif random.random() < 0.5:
            intervals.append([*operations, transactions.begin_late_transaction])
            follow_ups.insert(0, transactions.end_late_transaction)
        else:
            intervals.append(operations)
    return intervals


def _choose_operations(random: Random, weights: dict[Operation, int], count: int) -> list[Operation]:
    return random.choices(list(weights), list(weights.values()), k=count)
