"""Purges and limits on age, as they pass between the engines that share a folder, bucket or pool.

Such a *place* has a *board*: a few small notes that every engine there reads. docs/boards.md
describes the notes, and how a purge spreads.
"""
