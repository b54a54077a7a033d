"""A spec or a tier that leaves out a declaration cannot be defined, or cannot be made."""

import pytest

from examples.folder_tier.spec import FolderSpec
from examples.folder_tier.stored import StoredFiles
from examples.folder_tier.tier import FolderTier
from kvtier.tiering._contract.spec import TierSpec
from kvtier.tiering._contract.stored import StoredData
from kvtier.tiering._registry import TIERS, parse_settings, stored_at
from kvtier.tiering._scheduler.tier import Tier
from tests.stores import open_store

from .kinds import KINDS, STORING, refuses_scripts, registered

# These are written out, so that giving one of them a default fails a test.
DECLARATIONS = {
    TierSpec: (
        *("name", "title", "switch", "metrics", "is_lasting", "conflict", "staging", "capacity"),
        *("check_machine", "build", "attach", "stored_at", "trial_settings"),
    ),
    Tier: (
        *("open", "summary", "boards", "drop", "invalidate"),
        *("drain", "forget", "erase"),
    ),
    StoredData: (
        *("list_key", "verify_key", "addresses", "sizes", "listing", "verify"),
        *("require_removable", "remove", "trim", "require_data", "boards"),
    ),
}
EXAMPLES = {TierSpec: FolderSpec, Tier: FolderTier, StoredData: StoredFiles}


def subclass(base, name, members):
    return type(base)(name, (base,), {"__module__": __name__, **members})


def make(base, left_out=None):
    """Define and make a subclass that has the example's declarations, less one."""
    example = vars(EXAMPLES[base])
    members = {name: example[name] for name in DECLARATIONS[base] if name != left_out}
    if base is TierSpec:
        members["__annotations__"] = {"folder_url": str | None}
        members["folder_url"] = None
    return subclass(base, "Partial", members)()


@pytest.mark.parametrize("base", DECLARATIONS)
def test_the_declarations_are_enough(base):
    assert isinstance(make(base), base)


@pytest.mark.parametrize(
    ("base", "left_out"), [(base, name) for base, names in DECLARATIONS.items() for name in names]
)
def test_none_can_be_left_out(base, left_out):
    with pytest.raises(TypeError, match=left_out):
        make(base, left_out)


def test_the_switch_must_be_one_of_the_tiers_settings():
    with pytest.raises(TypeError, match="folder_path"):
        subclass(FolderSpec, "Misspelt", {"switch": "folder_path"})


def test_two_tiers_cannot_share_a_setting():
    twin = subclass(FolderSpec, "Twin", {"name": "twin", "switch": "folder_size"})
    with registered(FolderSpec, twin), pytest.raises(TypeError, match="a setting of the same name"):
        parse_settings({})


def test_a_tier_must_have_the_name_of_its_spec(tmp_path):
    class Misnamed(FolderSpec):
        def build(self, assembly):
            tier = super().build(assembly)
            tier.name = "another"
            return tier

    with registered(Misnamed), pytest.raises(TypeError, match="must have its spec's name"):
        open_store(**Misnamed.trial_settings(tmp_path, 1 << 20))


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_a_tier_is_off_until_its_settings_turn_it_on(kind, tmp_path):
    with registered(kind):
        assert not parse_settings({}).tiers
        on = parse_settings(kind.trial_settings(tmp_path, 1 << 20)).tiers
    assert [type(spec) for spec in on] == [kind]


@pytest.mark.parametrize("step", [1, -1], ids=["as registered", "in reverse"])
def test_each_address_goes_to_its_tier_whatever_their_order(tmp_path, step):
    addresses = {}
    with registered(*STORING):
        for kind in STORING:
            if not refuses_scripts(kind):
                (tmp_path / kind.name).mkdir()
                settings = kind.trial_settings(tmp_path / kind.name, 1 << 24)
                open_store(**settings).close()
                addresses[kind] = settings[kind.switch]
        TIERS[:] = TIERS[::step]
        places = stored_at(list(addresses.values()))
        expected = [{addresses[kind]} for kind in TIERS if kind in addresses]
    assert [set(place.addresses) for place in places] == expected
