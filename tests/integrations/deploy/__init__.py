"""Tests of the Helm chart against a real control plane, and of the Compose deployment."""
