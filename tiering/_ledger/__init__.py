"""Where each block is. It is pure bookkeeping, with no I/O, locks or frameworks."""
