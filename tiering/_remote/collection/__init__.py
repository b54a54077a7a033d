"""Keeps a bucket within its size limit and its limits on age, for a whole fleet.

One writer at a time holds the bucket's *lease* (`election.py`), and runs the *collector* in a
process of its own (`collector.py`). The collector keeps a *catalog* of every object (`catalog.py`),
and evicts from that. A *survey* is a listing of the whole bucket, which begins the catalog and now
and then corrects it (`survey.py`).

A writer makes a *claim* to room before it uploads, and later replaces the claim with a *report* of
what it wrote and used (`claims.py`). The collector's *tally* says how much the catalog holds. The
tally and the granted claims together stay within the limit, however many writers there are.

Nothing here needs the encryption key or a conditional write. Two collectors at once can at worst
miscount a few objects until the next survey, and a load that finds an object gone is a miss.

In this package, a bucket's *size* is its limit in bytes, and not what it now holds.
"""
