"""Audit any classifier, and harden it."""
