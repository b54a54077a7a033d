"""All the background work of an engine together pins at most three quarters of the host tier."""

from kvtier.tiering._ledger.table import GPU
from kvtier.tiering._scheduler.host_loans import MOST_LENT

from .moves import DISK, job, served
from .shapes import Setup
from .test_cluster import pool


def test_with_a_disk_alone_each_borrower_has_its_whole_share(start):
    cache = start(DISK).cache
    quarter = cache.ledger.host.slots.limit // 4
    assert [account.quota for account in cache.loans.accounts] == [quarter] * 3


def test_five_borrowers_share_one_account(start):
    sizes = {"device_blocks": 100, "host_blocks": 400, "disk_blocks": 2000, "remote_blocks": 4000}
    rig, other = pool(start, **sizes)
    accounts, slots = rig.cache.loans.accounts, rig.cache.ledger.host.slots.limit
    assert sum(account.share for account in accounts) == 9 / 8
    assert sum(account.quota > 0 for account in accounts) == 5
    assert sum(account.quota for account in accounts) <= MOST_LENT * slots

    rig.wait_for_disk()
    rig.world.paces["write", 0] = 0.5
    peaks = [0] * len(accounts)

    def watch():
        for number, account in enumerate(accounts):
            peaks[number] = max(peaks[number], account.held)

    rig.cache.tasks.changed.listen(watch)
    served(rig, *(job(number, 240) for number in range(12)))
    served(other, job(11, 240))
    assert sum(peak > 0 for peak in peaks) >= 3
    assert all(peak <= account.quota for peak, account in zip(peaks, accounts, strict=True))


def test_a_row_that_is_asked_for_twice_is_lent_once(start):
    rig = start(Setup())
    served(rig, job())
    cache = rig.cache
    row = cache.ledger.where.all_in(GPU)[0]
    loan = cache.arrange(cache.loans.open_account(0.1).borrow, [row, row])
    assert cache.run(loan.filled()) == [row]
    cache.arrange(loan.give_back)
    rig.settle()  # It fails on a pin that is not 0.
