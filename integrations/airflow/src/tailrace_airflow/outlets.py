"""Represents target tables as Airflow assets, which Airflow 2 calls datasets."""

from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

from tailrace_airflow.compat import Asset, AssetAlias
from tailrace_airflow.job import Table
from tailrace_airflow.names import Pattern, QualifiedName


def table_asset(connection: str, table: str) -> Any:
    """Returns a target table's asset, for another DAG's `schedule`. Both arguments use the job file's syntax."""
    if Asset is None:
        raise RuntimeError("datasets require Airflow 2.4 or newer")
    return _create_asset(connection, Pattern(table).name)


def create_assets(tables: Iterable[Table]) -> list[Any]:
    if Asset is None:
        return []
    assets = (_create_asset(table.target, table.into) for table in tables)
    return list({asset.uri: asset for asset in assets}.values())


def create_aliases(dag_id: str) -> list[Any]:
    """Returns the outlets of a task whose tables are resolved at run time."""
    return [AssetAlias(f"tailrace:{quote(dag_id)}")] if AssetAlias else []


def filter_aliases(outlets: Iterable[Any]) -> list[Any]:
    return [outlet for outlet in outlets if AssetAlias and isinstance(outlet, AssetAlias)]


def _create_asset(connection: str, table: QualifiedName) -> Any:
    # Connection names are case-insensitive, and "-", "." and "_" are equivalent in them.
    parts = [connection.lower().replace("-", "_").replace(".", "_"), table.schema, table.table]
    return Asset("tailrace://" + "/".join(quote(part, safe="") for part in parts if part))
