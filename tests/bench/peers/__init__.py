"""The loaders that Tailrace is compared with. Each has one implementation that takes a source and a target."""
