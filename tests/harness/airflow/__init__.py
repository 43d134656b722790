"""A temporary Airflow deployment that has the Tailrace provider installed."""
