"""An example tier, which keeps one file for each block and rank in a folder.

Copy this folder into `tiering/` and add `FolderSpec` to `TIERS`, as docs/adding-a-tier.md says.
It imports kvtier by its full name and its own files by relative names, so it works in both places.
Start reading with `spec.py`.
"""
