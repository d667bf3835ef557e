"""The workspace and its slide files: the only code that writes them."""
