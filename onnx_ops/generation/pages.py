"""Who holds which page of the KV cache, and which pages can be used again.

A full page is named by a hash of every token up to its end. A request that starts with the same
tokens finds it by that key, and shares it. This module only keeps count; the runner has the memory.
"""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Callable, Sequence

from onnx_ops.generation.request import Request

NO_PAGE = -1


class Pool:
    """The pages of the layers that have one window.

    Args:
        window: how many earlier tokens a token sees, or None for all.
        limit: the most pages that there may ever be.
        kept: up to this many, the pool grows before it gives up a page that could be reused.
        first: the size that it starts with, when first used.
        resize: makes the memory hold this many pages, or raises MemoryError.
    """

    def __init__(
        self, window: int | None, limit: int, kept: int, first: int, resize: Callable[[int], None]
    ) -> None:
        self.window, self.limit = window, limit
        self.ceiling = limit  # or the size at which memory ran out
        self._kept, self._first, self._resize = kept, first, resize
        self.size = 0
        self.clear()

    def clear(self) -> None:
        self._holders: dict[int, int] = {}
        self._free = list(reversed(range(self.size)))
        self._unused: OrderedDict[int, None] = OrderedDict()  # named and not held, oldest first
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def held(self) -> int:
        return len(self._holders)

    def available(self, wanted: int) -> int:
        """How many of `wanted` pages can be taken. Grows if that helps."""
        while self.size < self.ceiling and (
            self.size - self.held < wanted or (len(self._free) < wanted and self.size < self._kept)
        ):
            self._grow(min(max(2 * self.size, self._first), self.ceiling))
        return min(wanted, self.size - self.held)

    def has_spare(self) -> bool:
        """Whether the next page is taken without growing."""
        return bool(self._free or (self._unused and self.size >= min(self._kept, self.ceiling)))

    def take(self) -> int:
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._unused.popitem(last=False)
            del self._pages[self._keys.pop(page)]
        self._holders[page] = 1
        return page

    def has(self, key: bytes) -> bool:
        return key in self._pages

    def share(self, key: bytes) -> int:
        page = self._pages[key]
        self._unused.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1
        return page

    def name(self, page: int, key: bytes) -> None:
        if key not in self._pages:
            self._pages[key], self._keys[page] = page, key

    def release(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page] == 0:
            del self._holders[page]
            if page in self._keys:
                self._unused[page] = None
            else:
                self._free.append(page)

    def _grow(self, size: int) -> None:
        try:
            self._resize(size)
        except MemoryError:
            self.ceiling = self.size
        else:
            self._free[:0] = reversed(range(self.size, size))
            self.size = size


class Pages:
    """Each request's pages, in every pool. `shift_of` is `Manifest.position_shift`."""

    def __init__(
        self,
        pools: Sequence[Pool],
        page_size: int,
        *,
        reuses: bool,
        shift_of: Callable[[int], int] = lambda _: 0,
    ) -> None:
        self.pools, self.page_size, self._shift_of = pools, page_size, shift_of
        self._reuses = reuses and bool(pools)
        self._has_windows = any(pool.window is not None for pool in pools)

    def most_tokens(self) -> int | None:
        """The longest sequence that can run alone, if the pools set a limit."""
        limits = [pool.limit for pool in self.pools if pool.limit < self._needed(pool, 2**62)]
        return min(limits) * self.page_size if limits else None

    def let_grow(self) -> None:
        """Memory that once ran out may be free again."""
        for pool in self.pools:
            pool.ceiling = pool.limit

    def are_outdated(self, request: Request, length: int) -> bool:
        """Whether a sequence of this length has other keys than the request's pages hold."""
        return self._shift_of(length) != request.shift

    def open(self, request: Request) -> None:
        if self.are_outdated(request, len(request.tokens)):
            request.shift, request.page_keys = self._shift_of(len(request.tokens)), []
        request.computed, request.pages = 0, [array("i") for _ in self.pools]

    def close(self, request: Request) -> None:
        """Last page first, since no page can be reused without those before it."""
        for pool, row in zip(self.pools, request.pages, strict=True):
            for page in reversed(row):
                if page != NO_PAGE:
                    pool.release(page)
        request.computed, request.pages = 0, []

    def have_room_for(self, requests: Sequence[Request]) -> bool:
        """Whether all can get pages for the tokens that they have now."""
        for number, pool in enumerate(self.pools):
            lacking = 0
            for request in requests:
                held = len(request.pages[number]) - self._first_seen(pool, request.computed)
                lacking += max(self._needed(pool, len(request.tokens)) - held, 0)
            if lacking > pool.ceiling - pool.held:
                return False
        return True

    def next_key(self, request: Request) -> bytes | None:
        """The key of the page that the request is about to fill, if it could share that."""
        number = request.computed // self.page_size
        # The last token is always computed, for its logits.
        can_share = self._reuses and (number + 1) * self.page_size < len(request.tokens)
        return self._key(request, number) if can_share else None

    def reuse(self, request: Request) -> None:
        """Skips as many of the request's next tokens as lie in known pages."""
        if not self._reuses or request.computed % self.page_size:
            return
        start = end = request.computed // self.page_size
        whole_since = [0] * len(self.pools)  # from here on, the pool has every page
        for number in range(start, (len(request.tokens) - 1) // self.page_size):
            key, tokens = self._key(request, number), (number + 1) * self.page_size
            missing = [i for i, pool in enumerate(self.pools) if not pool.has(key)]
            if any(self.pools[i].window is None for i in missing):
                break
            for i in missing:
                whole_since[i] = number + 1
            firsts = (self._first_seen(pool, tokens) for pool in self.pools)
            if all(since <= first for since, first in zip(whole_since, firsts, strict=True)):
                end = number + 1

        before, request.computed = request.computed, end * self.page_size
        for pool, row in zip(self.pools, request.pages, strict=True):
            first = self._first_seen(pool, request.computed)
            keys = enumerate(request.page_keys[start:end], start)
            row.extend(pool.share(key) if number >= first else NO_PAGE for number, key in keys)
        self._leave_behind(request, before)
        if not request.was_evicted:
            request.reused_tokens += request.computed - before

    def reserve(self, request: Request, count: int) -> int:
        """Takes pages for as many of the request's next `count` tokens as it can, and says so."""
        start, size = request.computed, self.page_size
        fits_its_last_page = 0 < start % size <= size - count
        if fits_its_last_page:
            return count
        pairs = list(zip(self.pools, request.pages, strict=True))
        for pool, row in pairs:
            pages = len(row) + pool.available(self._count(start + count) - len(row))
            count = min(count, pages * size - start)
        for pool, row in pairs:
            row.extend(pool.take() for _ in range(self._count(start + count) - len(row)))
        return count

    def reserve_spare(self, request: Request) -> bool:
        """As `reserve` for one token, but moves no memory, so a step may be running."""
        if request.computed % self.page_size:
            return True
        return all(pool.has_spare() for pool in self.pools) and self.reserve(request, 1) == 1

    def advance(self, request: Request, count: int) -> None:
        """Once a step with `count` more of its tokens has started. Later steps run after it."""
        before, size = request.computed, self.page_size
        request.computed += count
        if self._reuses and before % size + count >= size:
            for number in range(before // size, request.computed // size):
                for pool, row in zip(self.pools, request.pages, strict=True):
                    pool.name(row[number], self._key(request, number))
        if self._has_windows:
            self._leave_behind(request, before)

    def _leave_behind(self, request: Request, before: int) -> None:
        """Releases the pages that its windows have passed since it had `before` tokens."""
        for pool, row in zip(self.pools, request.pages, strict=True):
            for n in range(
                self._first_seen(pool, before), self._first_seen(pool, request.computed)
            ):
                if row[n] != NO_PAGE:
                    pool.release(row[n])
                    row[n] = NO_PAGE

    def _key(self, request: Request, number: int) -> bytes:
        keys, size = request.page_keys, self.page_size
        while len(keys) <= number:
            tokens = request.tokens[len(keys) * size : (len(keys) + 1) * size]
            before = keys[-1] if keys else request.shift.to_bytes(8)
            keys.append(hashlib.sha256(before + tokens.tobytes()).digest())
        return keys[number]

    def _count(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def _first_seen(self, pool: Pool, position: int) -> int:
        """The first page that the token at `position` reads."""
        return 0 if pool.window is None else max(position - pool.window, 0) // self.page_size

    def _needed(self, pool: Pool, tokens: int) -> int:
        """The fewest pages with which a sequence can reach this length."""
        pages = self._count(tokens)
        return pages if pool.window is None else min(pages, self._count(pool.window) + 1)
