"""Where each block is. It is pure bookkeeping, with no I/O, locks or frameworks."""

from .._keys import MOST_GROUPS, make_key
from .extras import unpack_extras
from .leases import Hints
from .origins import named_tenant, tenant_of
from .shape import Shape
