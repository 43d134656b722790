"""Fault injection into Kafka runs, including broker restarts, while a producer writes to the topic."""
