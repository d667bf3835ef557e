"""Training loops and batch feeding."""
