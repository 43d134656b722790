# Loads the CSV files that have been dropped into incoming/, and moves them to archive/:
#
#   export TAILRACE_CONN_LANDING=file:///srv/landing
#   export TAILRACE_CONN_DWH=postgres://user@localhost:6432/dwh
#   tailrace run examples/daily-drop.yaml
#
# The arriving rows replace all rows of their days, so a corrected file can be dropped later, under any name.
# If one run finds several files for the same day, it takes that day from the newest.
name: daily-drop
source: landing
target: dwh
tables:
  - from: incoming/sales_*.csv
    into: raw.sales
    mode: delete_insert
    key: day
    archive: archive
    multiple_files: newest
    columns:
      day: date
      shop: text
      amount: numeric(12,2)
