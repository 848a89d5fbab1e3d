"""Works out what the figures mean: the call sites by name, and the verdict."""
