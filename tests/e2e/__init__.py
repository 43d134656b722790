"""End-to-end tests: the `tailrace` binary against real local servers."""
