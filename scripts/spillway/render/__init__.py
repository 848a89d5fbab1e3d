"""Puts results into words, tables, JSON and the page."""
