"""Hooks on vLLM's block pool: which blocks get a hash, and which lose one.

The hooks wrap methods of the one pool object. They record what those methods do, and keep a purged
request's blocks from getting hashes. The pool's own reuse callback would not be enough: it misses
blocks that lose their hash in any other way.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterable
from itertools import islice
from typing import Any, NamedTuple
from weakref import WeakSet

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock, get_group_id
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.request import Request, RequestStatus

from ...tiering._ledger import Shape, tenant_of
from ...tiering._scheduler import DeviceChanges
from .cache_groups import served_groups
from .hashed_tails import HashedTails

_HOOKED = (
    "cache_full_blocks",
    "cache_partial_block",
    "move_block_hashes",
    "_remove_cached_block_hashes",
    "reset_prefix_cache",
)


class Fill(NamedTuple):
    """Device blocks of one request and group that got their hashes together."""

    request: Request
    group: int
    blocks: dict[int, int]  # By their number in the chain. A tail's one block has number 0.
    written: int  # How many of the chain's blocks earlier steps, or a load, had written by then.
    is_loaded: bool  # The blocks got their hashes at the end of a load.
    tail_end: int = 0  # If set, the one block got the hash of a tail that ends at this token.

    def entry(self, block: int) -> int | tuple[int, int]:
        """Identifies the hash that this fill gave a block. A block can also have tails' hashes."""
        return (block, self.tail_end) if self.tail_end else block


def _is_loading(request: Request) -> bool:
    return request.status == RequestStatus.WAITING_FOR_REMOTE_KVS


class BlockPoolHooks:
    """What the block pool has done since the last step. The scheduler's thread owns it.

    A hash does not prove that the bytes exist, as vLLM sets it before the forward pass. So a fill
    is *unconfirmed*, and is not handed on, until the output of the step that wrote it has come
    back.
    """

    def __init__(
        self,
        manager: KVCacheManager,
        before_reset: Callable[[], None],
        on_reset: Callable[[], None],
    ) -> None:
        """`before_reset` may free blocks that stand in a reset's way. `on_reset` comes after."""
        self.pool = manager.block_pool
        self.reused: list[int] = []  # Blocks that lost their hash because vLLM handed them out.
        self.lost: list[int] = []  # Blocks that lost their hash in any other way.
        self._manager = manager
        # From vLLM's numbers for the groups to kvtier's.
        served = served_groups(manager.kv_cache_config)
        self._groups = {theirs: ours for ours, theirs in enumerate(served)}
        self._fresh: list[Fill] = []  # Fills that belong to no step yet.
        self._in_flight: deque[list[Fill]] = deque()  # The fills of each step under way.
        self._unconfirmed: dict[int | tuple[int, int], Fill] = {}  # By `Fill.entry`.
        self.tails = HashedTails()
        self._salted: dict[int, int] = {}  # The tenant of each block whose request had a salt.
        self._purged: WeakSet[Request] = WeakSet()
        self._has_purged = False  # Asking a `WeakSet` is too slow to do for every block.
        self._keeps_tails = False  # True while vLLM hashes whole blocks of full attention.
        self._hook_hashing()
        self._hook_unhashing(before_reset, on_reset)

    def unhook(self) -> None:
        for name in _HOOKED:
            vars(self.pool).pop(name, None)

    def step_dispatched(self, scheduled: dict[str, int]) -> DeviceChanges:
        """Assign the new fills to the step that starts, and return the blocks that lost a hash."""
        fills = self._fresh
        self._fresh = []
        for fill in fills:
            # Priority scheduling can preempt a request after hashing its share of this step.
            if fill.request.request_id not in scheduled:
                self._evict_unwritten(fill)
        this_step: list[Fill] = []
        self._in_flight.append(this_step)
        for fill in fills:
            # vLLM can hash a last recurrent state as it aborts a request. That request is closed
            # when the previous step returns, so its fill must come with that step.
            if fill.request.is_finished() and len(self._in_flight) > 1:
                self._in_flight[-2].append(fill)
            else:
                this_step.append(fill)
        reused = self.reused
        self.reused = []
        return DeviceChanges(reused, self.take_lost(), self.next_to_go)

    def take_lost(self) -> list[int]:
        lost = self.lost
        self.lost = []
        return lost

    def step_returned(self) -> list[Fill]:
        """The fills that are now complete, less any block that has lost its hash since."""
        fills = self._in_flight.popleft() if self._in_flight else []
        if self._fresh:  # vLLM hashes between steps only what returned steps have written.
            fills = fills + self._fresh
            self._fresh = []
        unconfirmed = self._unconfirmed
        for fill in fills:
            for number, block in list(fill.blocks.items()):
                entry = fill.entry(block)
                if unconfirmed.get(entry) is fill:
                    del unconfirmed[entry]
                else:
                    del fill.blocks[number]
        return fills

    def unconfirmed_blocks(self, requests: Collection[Request]) -> list[int]:
        """The blocks of these requests that have a hash, and whose step has not come back."""
        entries = (entry for entry, fill in self._unconfirmed.items() if fill.request in requests)
        return [entry if isinstance(entry, int) else entry[0] for entry in entries]

    def distrust_unconfirmed(self) -> None:
        """Hand on none of the blocks that are unconfirmed now, even when their steps come back."""
        self._unconfirmed.clear()

    def blocks_of(self, tenants: Collection[int]) -> list[int]:
        """Salted tenants' cached blocks, also partly filled ones that the ledger lacks."""
        return [block for block, owner in self._salted.items() if owner in tenants]

    def stop_caching(self, requests: Iterable[Request]) -> None:
        """Give no hash to any block that these requests load or compute from now on."""
        self._purged.update(requests)
        self._has_purged = True

    def evict(self, blocks: Iterable[int]) -> bool:
        """Take these blocks out of the prefix cache. Returns False if none was in it."""
        cached = {block for block in blocks if self.pool.blocks[block].block_hash is not None}
        self.pool.evict_blocks(cached)
        return bool(cached)

    def is_empty(self) -> bool:
        """Whether the device holds no KV at all, cached or in use."""
        return not self.has_cached_blocks() and not self._used()

    def has_cached_blocks(self) -> bool:
        return len(self.pool.cached_block_hash_to_block) > 0

    def is_in_use(self) -> bool:
        return self._used() > 0

    def next_to_go(self, count: int) -> list[int]:
        """The free blocks that vLLM will hand out next, in that order."""
        queue = self.pool.free_block_queue.iter_blocks_after(None)
        return [block.block_id for block in islice(queue, count)]

    def only_holders(self, requests: Iterable[Request]) -> bool:
        """Whether these requests hold all the blocks that are in use."""
        tables = (self._manager.get_block_ids(request.request_id) for request in requests)
        held = {block for groups in tables for table in groups for block in table}
        return len(held - {self.pool.null_block.block_id}) == self._used()

    def tables_to_load(self, request: Request, shape: Shape) -> list[list[int]]:
        """Each group's blocks, just after vLLM has allocated for a load."""
        name = request.request_id
        managers = self._manager.coordinator.single_type_managers
        for number, group in zip(self._groups, shape.groups, strict=True):
            # vLLM allocates a whole window before the hit's end, but keeps and reads only what is
            # in the window before the prompt's end. A block left unfilled could be cached as it is.
            if group.draft:
                managers[number].remove_skipped_blocks(name, request.num_prompt_tokens)
        tables = self._manager.get_block_ids(name)
        return [tables[number] for number in self._groups]

    def take_back(self, request: Request) -> None:
        """Leave a request that waits for a load as vLLM leaves one whose load failed."""
        request.num_computed_tokens = 0
        self._manager.free(request)

    def _used(self) -> int:
        usable = self.pool.num_gpu_blocks - 1  # vLLM sets one aside as its null block.
        return usable - self.pool.get_num_free_blocks()

    def _evict_unwritten(self, fill: Fill) -> None:
        """Take a fill's hashes from those of its blocks that no step is going to write."""
        unwritten = {
            block
            for number, block in fill.blocks.items()
            if number >= fill.written and self._unconfirmed.get(fill.entry(block)) is fill
        }
        self.pool.evict_blocks(unwritten)

    def _add_fill(self, request: Request, group: int, size: int, blocks: dict[int, int]) -> None:
        """Record that whole blocks of `size` tokens got hashes. `group` is vLLM's number."""
        if not blocks:
            return
        written = request.num_computed_tokens // size
        fill = Fill(request, self._groups[group], blocks, written, _is_loading(request))
        self._fresh.append(fill)
        for block in blocks.values():
            self._unconfirmed[block] = fill
        if request.cache_salt:
            self._salted.update(dict.fromkeys(blocks.values(), tenant_of(request.cache_salt)))

    def _add_tail(self, request: Request, group: int, block: int, end: int, written: int) -> None:
        """Record that a block got the hash of a tail that ends at the token `end`.

        `written` is how many of the request's tokens have KV before the step now being planned.
        """
        if not self.tails.add(request, block, end):
            return
        written_blocks = 1 if end <= written else 0
        is_loaded = _is_loading(request)
        fill = Fill(request, self._groups[group], {0: block}, written_blocks, is_loaded, end)
        self._fresh.append(fill)
        self._unconfirmed[fill.entry(block)] = fill

    def _hook_hashing(self) -> None:
        """Wrap the three methods by which a block gets a hash."""
        pool: Any = self.pool
        cache_full = pool.cache_full_blocks
        cache_partial = pool.cache_partial_block
        move = pool.move_block_hashes
        managers = self._manager.coordinator.single_type_managers
        is_full_attention = [isinstance(each, FullAttentionManager) for each in managers]

        def cache_full_blocks(
            request: Request,
            blocks: list[KVCacheBlock],
            num_cached_blocks: int,
            num_full_blocks: int,
            block_size: int,
            kv_cache_group_id: int,
            block_mask: list[bool] | None = None,
            **options: Any,
        ) -> None:
            if self._has_purged and request in self._purged:
                return
            first = num_cached_blocks
            end = num_full_blocks
            group = kv_cache_group_id
            self._keeps_tails = is_full_attention[group]
            cache_full(request, blocks, first, end, block_size, group, block_mask, **options)
            self._keeps_tails = False
            hashed = {}
            for number in range(first, end):
                block = blocks[number]
                if not block.is_null and (block_mask is None or block_mask[number - first]):
                    hashed[number] = block.block_id
            self._add_fill(request, group, block_size, hashed)

        def cache_partial_block(
            request: Request,
            block: KVCacheBlock,
            num_tokens: int,
            kv_cache_group_id: int,
            block_size: int,
            **options: Any,
        ) -> Any:
            if self._has_purged and request in self._purged:
                return None
            group = kv_cache_group_id
            key = cache_partial(request, block, num_tokens, group, block_size, **options)
            if key is None:
                return None
            if request.cache_salt and block.block_id not in self._salted:
                self._salted[block.block_id] = tenant_of(request.cache_salt)
            if num_tokens % block_size:
                written = request.num_computed_tokens
                self._add_tail(request, group, block.block_id, num_tokens, written)
            elif key == block.block_hash:  # A recurrent checkpoint can come this way too.
                number = num_tokens // block_size - 1
                self._add_fill(request, group, block_size, {number: block.block_id})
            return key

        def move_block_hashes(src_block: KVCacheBlock, dst_block: KVCacheBlock) -> None:
            tenant = self._salted.get(src_block.block_id)
            if tenant is not None:
                self._salted[dst_block.block_id] = tenant
            moving = self.tails.in_block(src_block.block_id)
            move(src_block, dst_block)
            if key := dst_block.block_hash:
                # Nothing is in the new block until the step, which first copies the state there.
                for request, end in moving:
                    self._add_tail(request, get_group_id(key), dst_block.block_id, end, written=0)

        pool.cache_full_blocks = cache_full_blocks
        pool.cache_partial_block = cache_partial_block
        pool.move_block_hashes = move_block_hashes

    def _hook_unhashing(
        self, before_reset: Callable[[], None], on_reset: Callable[[], None]
    ) -> None:
        """Wrap the two methods by which a block loses its hashes."""
        pool: Any = self.pool
        remove = pool._remove_cached_block_hashes
        reset = pool.reset_prefix_cache

        def remove_hashes(block: KVCacheBlock) -> Any:
            # A block that fills still has its tail's KV, and vLLM gives it that hash back at once.
            if self._keeps_tails:
                return remove(block)
            # Only a block that is being handed out is free, and yet not in the free queue.
            if not block.ref_cnt and block.prev_free_block is None:
                self.reused.append(block.block_id)
            else:
                self.lost.append(block.block_id)
            self._unconfirmed.pop(block.block_id, None)
            if self.tails.ends:
                for end in self.tails.remove(block.block_id):
                    self._unconfirmed.pop((block.block_id, end), None)
            if self._salted:
                self._salted.pop(block.block_id, None)
            return remove(block)

        def reset_prefix_cache() -> bool:
            before_reset()
            done = bool(reset())
            if done:
                self._unconfirmed.clear()
                self.tails.clear()
                self._salted.clear()
                on_reset()
            return done

        pool._remove_cached_block_hashes = remove_hashes
        pool.reset_prefix_cache = reset_prefix_cache
