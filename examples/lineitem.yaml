# Copies one table from PostgreSQL into Greenplum, or into another PostgreSQL:
#
#   export TAILRACE_CONN_SOURCE=postgres://user@localhost:5432/shop
#   export TAILRACE_CONN_DWH=postgres://user@localhost:6432/dwh
#   tailrace run examples/lineitem.yaml
#
# The first run creates the schema and the table; each later one replaces the rows, all at once.
name: lineitem
source: source
target: dwh
tables:
  - from: public.lineitem
    into: tpch.lineitem
