"""`tailrace dbt`, with its files built by real dbt."""
