"""Rebuilds and scores the ready-made breast reader. docs/ready.md gives the commands."""
