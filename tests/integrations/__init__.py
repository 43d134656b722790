"""Tests of Tailrace with Airflow, dbt, Kubernetes, Compose and a browser, and of the tutorial."""
