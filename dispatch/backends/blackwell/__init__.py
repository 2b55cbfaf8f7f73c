"""Blackwell's candidates, their cost, and the adapter of its kernel."""
