"""Spark's JDBC access to PostgreSQL and Greenplum."""

from typing import Any
from urllib.parse import urlsplit


class Jdbc:
    def __init__(self, spark: Any, url: str) -> None:
        self._spark, parts = spark, urlsplit(url)
        self.url = f"jdbc:postgresql://{parts.hostname}:{parts.port}{parts.path}"
        self.connection_properties = {"user": parts.username, "driver": "org.postgresql.Driver"}

    def write(self, table: str, rows: Any) -> None:
        # With `stringtype`, the server accepts a string for a uuid or jsonb column.
        options = {"reWriteBatchedInserts": "true", "batchsize": "10000", "stringtype": "unspecified"}
        rows.write.jdbc(self.url, table, "append", self.connection_properties | options)

    def analyze(self, tables: list[str]) -> None:
        properties = self._spark._jvm.java.util.Properties()
        properties.putAll(self.connection_properties)
        connection = self._spark._jvm.java.sql.DriverManager.getConnection(self.url, properties)
        for table in tables:
            connection.createStatement().execute(f"analyze {table}")
        connection.close()
