"""Tests that kill, pause and disconnect loads at injection points while a writer changes the source."""
