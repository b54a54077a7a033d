"""The catalog against a plain dictionary, and collections that run beside each other."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvtier.tiering._remote.bucket import Bucket
from kvtier.tiering._remote.collection import by_hand, survey
from kvtier.tiering._remote.collection.archive import Archive
from kvtier.tiering._remote.collection.changes import (
    Changes,
    StoredObject,
    Times,
    pack_removed,
    pack_times,
)

AUTHOR = "0" * 16


def stem(number):
    folder = f"{number % 3:024x}/{('plain', 'a' * 16)[number % 2]}/{number % 7:016x}"
    return f"{folder}/{256 * (number + 1)}-{('span', 'checkpoint')[number % 5 == 0]}-{number:032x}"


def parts_of(each):
    return [f"{each.stem}.{p}.{r}" for p in range(each.pieces) for r in range(each.ranks)]


@pytest.mark.parametrize("seed", range(3))
def test_it_has_what_was_reported_in_the_order_of_use_also_after_a_takeover(in_folder, seed):
    chance = random.Random(seed)
    bucket = Bucket(in_folder.url, 5, may_make=True)
    archive = Archive(bucket)
    objects, used = {}, {}
    for _ in range(25):
        written, touched, removed = (chance.sample(range(150), count) for count in (12, 20, 4))
        new = {
            n: StoredObject(stem(n), 1 + n % 3, 1 + n % 2, chance.randrange(99)) for n in written
        }
        times = {n: chance.randrange(1, 40) for n in touched}
        packed = pack_times({stem(n): Times(time) for n, time in times.items()})
        changes = Changes(list(new.values()), packed, pack_removed(map(stem, removed)))
        archive.catalog.apply(changes)
        archive.append(AUTHOR, [changes])
        objects |= new
        used |= {n: max(time, used.get(n, 0)) for n, time in times.items()}
        for number in removed:
            objects.pop(number, None)
            used.pop(number, None)
        if chance.random() < 0.2:
            archive.save(AUTHOR)
        if chance.random() < 0.3:
            archive = Archive(bucket)
            archive.catch_up()
        catalog = archive.catalog
        assert catalog.held == sum(each.size for each in objects.values())
        order = sorted(objects, key=lambda n: (used.get(n, 0), -n))[:30]
        expected = [path for number in order for path in parts_of(objects[number])]
        assert catalog.paths_of(catalog.longest_unused(30)) == expected


def test_a_survey_adds_up_parts_across_slices_and_corrects_the_catalog(in_folder, monkeypatch):
    monkeypatch.setattr(survey, "SLICE_PARTS", 4)
    bucket = Bucket(in_folder.url, 5, may_make=True)
    there = [StoredObject(stem(number), 3, 2, 60) for number in range(3)]
    for path in (path for each in there for path in parts_of(each)):
        bucket.write(path, bytes(10))
    catalog = Archive(bucket).catalog
    catalog.apply(Changes([there[0]._replace(size=1), StoredObject(stem(8), 1, 1, 500)]))
    slices = survey.begin_or_resume(bucket, catalog, 1.0)
    catalog.apply(Changes([there[1], meanwhile := StoredObject(stem(9), 1, 1, 7)]))
    for listed in slices:
        survey.take_in(catalog, listed, 2.0)
    assert catalog.is_whole and catalog.held == 3 * 60 + 7
    expected = [path for each in (*there, meanwhile) for path in parts_of(each)]
    assert sorted(catalog.paths_of(catalog.longest_unused(9))) == sorted(expected)


def test_two_collections_in_a_folder_do_not_disturb_each_other(in_folder):
    bucket = Bucket(in_folder.url, 5, may_make=True)
    for tenant in range(300):
        (folder := bucket.store._tree.root / f"{'a' * 24}/plain/{tenant:016x}").mkdir(parents=True)
        (folder / f"256-span-{tenant:032x}.0.0").write_bytes(b"x")
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(by_hand.collect, [bucket] * 2, [0] * 2))
    assert not in_folder.objects()
