"""What a release has stored and documented, which every later build must still accept."""
