"""The `spillway` command: runs programs under Spillway, and reads their reports."""
