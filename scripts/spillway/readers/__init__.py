"""Turns reports, traces, snapshots and live pages into the model, and refuses bad ones."""
