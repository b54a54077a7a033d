"""Which weights an engine has: names that a copy shares, and that a changed file does not."""
