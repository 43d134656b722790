"""Client scripts for a Tailrace cluster. Like the peer scripts, each reads a `Task` file."""
