# Takes a module's tables from a configuration table, afresh at the start of each run:
#
#   tailrace resolve examples/tables-from.yaml --param module=sales    # prints the entries
#   tailrace run examples/tables-from.yaml --param module=sales
#
# The connection `config` has this table, with one row per table to load:
#
#   create table etl.loads (
#     module_name       text not null,
#     is_active         boolean not null,
#     source_connection text not null,  -- a connection's name, never a URL
#     source_table      text,           -- schema.table
#     target_connection text not null,
#     target_table      text not null,  -- schema.table
#     load_mode         text not null,  -- full, increment, or upsert (by primary key)
#     select_text       text,           -- a query to load instead of source_table
#     filter_column     text,           -- the column that increment and upsert follow
#     filter_value      text            -- its first value, inclusive, or `target`
#   );
#
# Each column of the query is a table key, and a NULL or blank cell leaves that key unset. An array gives a list, such
# as `key`, and a JSON object gives a map, such as `columns`. Tailrace keeps each position in the target, so
# filter_value matters only to a table's first load, and nothing is written back to etl.loads.
name: configured
params: {module: null}
tables_from:
  connection: config
  query: |
    select source_connection as source,
           target_connection as target,
           case when coalesce(trim(select_text), '') = '' then source_table end as "from",
           select_text as query,
           target_table as "into",
           case load_mode
             when 'full' then 'replace'
             when 'increment' then 'append'
             when 'upsert' then 'merge'
             else load_mode
           end as mode,
           case when load_mode <> 'full' then filter_column end as cursor,
           case when load_mode <> 'full' then filter_value end as initial
    from etl.loads
    where module_name = {{ module }} and is_active
    order by target_table
