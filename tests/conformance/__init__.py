"""Requirements for every source and sink: values are preserved, and each row is loaded exactly once despite faults."""
