"""TPC-H's `lineitem` table, generated once per scale and cached."""

import subprocess
import sys
import tempfile
from pathlib import Path

from harness.cache import CACHE
from harness.database import Database

LINEITEM_COLUMNS = """
    l_orderkey bigint not null,
    l_partkey integer not null,
    l_suppkey integer not null,
    l_linenumber integer not null,
    l_quantity numeric(15,2) not null,
    l_extendedprice numeric(15,2) not null,
    l_discount numeric(15,2) not null,
    l_tax numeric(15,2) not null,
    l_returnflag char(1) not null,
    l_linestatus char(1) not null,
    l_shipdate date not null,
    l_commitdate date not null,
    l_receiptdate date not null,
    l_shipinstruct char(25) not null,
    l_shipmode char(10) not null,
    l_comment varchar(44) not null
"""


def generate_lineitem_csv(scale: float) -> Path:
    cache = CACHE / "tpch"
    file = cache / f"lineitem-{scale:g}.csv"
    if not file.exists():
        cache.mkdir(parents=True, exist_ok=True)
        generator = Path(sys.executable).with_name("tpchgen-cli")
        # Renamed when complete, so that an interrupted or concurrent run never reads half a file.
        with tempfile.TemporaryDirectory(dir=cache) as temporary_directory:
            options = [f"--scale-factor={scale}", "--tables=lineitem", f"--output-dir={temporary_directory}", "--quiet"]
            subprocess.run([generator, "csv", *options], check=True, timeout=3600)
            Path(temporary_directory, "lineitem.csv").replace(file)
    return file


def load_lineitem(database: Database, scale: float, table: str = "lineitem", *, primary_key: bool = True) -> int:
    """Creates, fills and analyses `table` in PostgreSQL, and returns its row count: 3 M at scale 0.5."""
    with generate_lineitem_csv(scale).open("rb") as file, database.connect() as connection:
        with connection.transaction(), connection.cursor() as cursor:
            cursor.execute(f"create table {table} ({LINEITEM_COLUMNS})")
            # With FREEZE, the first reader does not rewrite every page to set hint bits, which would skew its timing.
            with cursor.copy(f"copy {table} from stdin (format csv, header, freeze)") as copy:
                while block := file.read(1 << 20):
                    copy.write(block)
            row_count = cursor.rowcount
        if primary_key:
            connection.execute(f"alter table {table} add primary key (l_orderkey, l_linenumber)")
        connection.execute(f"analyze {table}")
    return row_count
