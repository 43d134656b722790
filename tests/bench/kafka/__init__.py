"""The Kafka benchmark's event generator, target tables and peer loaders."""
