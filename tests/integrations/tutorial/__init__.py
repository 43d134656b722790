"""The manual's tutorial, run as it is written."""
