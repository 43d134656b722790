"""Loopback proxies that observe, delay or interrupt traffic between Tailrace and a test's own servers."""
