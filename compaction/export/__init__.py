"""Traces as rows of a table, and those rows as files."""
