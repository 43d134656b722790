"""Re-exports the Airflow names that were moved or added between Airflow 2.3 and the latest release."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = [
    "DAG",
    "IS_AIRFLOW_2",
    "AirflowException",
    "AirflowFailException",
    "AirflowSkipException",
    "Asset",
    "AssetAlias",
    "BaseHook",
    "BaseOperator",
    "XComArg",
    "conf",
]


def _import_first(*import_paths: str) -> Any:
    """Imports the first `module:name` in `import_paths` that this Airflow version has. Returns None if it has none."""
    for import_path in import_paths:
        module, name = import_path.split(":")
        try:
            return getattr(import_module(module), name)
        except (ImportError, AttributeError):
            continue
    return None


IS_AIRFLOW_2: bool = import_module("airflow").__version__.startswith("2.")

# `Asset` is None before Airflow 2.4, and `AssetAlias` before Airflow 2.10.
Asset = _import_first("airflow.sdk:Asset", "airflow.datasets:Dataset")
AssetAlias = _import_first("airflow.sdk:AssetAlias", "airflow.datasets:DatasetAlias")

if TYPE_CHECKING:
    from airflow.sdk import DAG, BaseHook, BaseOperator, XComArg, conf
    from airflow.sdk.exceptions import AirflowException, AirflowFailException, AirflowSkipException
else:
    DAG = _import_first("airflow.sdk:DAG", "airflow.models.dag:DAG")
    BaseHook = _import_first("airflow.sdk:BaseHook", "airflow.hooks.base:BaseHook")
    BaseOperator = _import_first("airflow.sdk:BaseOperator", "airflow.models.baseoperator:BaseOperator")
    XComArg = _import_first("airflow.sdk:XComArg", "airflow.models.xcom_arg:XComArg")
    conf = _import_first("airflow.sdk:conf", "airflow.configuration:conf")
    AirflowException, AirflowFailException, AirflowSkipException = (
        _import_first(f"airflow.sdk.exceptions:{name}", f"airflow.exceptions:{name}")
        for name in ("AirflowException", "AirflowFailException", "AirflowSkipException")
    )
