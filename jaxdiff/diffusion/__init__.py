"""The forward process: how clean text is corrupted, and how much at each time."""
