"""Decides which tokens of which requests each step runs.

Every running request gets its next token, and prompts share what is left of the step. Waiting
requests start as soon as there is a place and there are pages, and calls take turns at that. When
pages run out, the youngest request is evicted and is computed again later. So the oldest always
gets on, and none fails that could run alone.

After a step that fails, steps are half as large for a while. That either gets round a lack of
memory, or ends in a small step of the one request that is to blame.
"""

from collections import deque

from onnx_ops.generation.pages import Pages
from onnx_ops.generation.request import Call, Request

# A stream that nobody reads gets this many steps ahead. Then it rests, and yields to any other.
LOOKAHEAD = 16
SMALL_STEPS = 1024  # after a failure, so many steps stay small
FEWEST_TOKENS = 64  # a step of one request and no more tokens is not halved

Step = list[tuple[Request, int]]  # each request, and how many of its tokens run


class Scheduler:
    def __init__(
        self, pages: Pages, max_batch: int, prompt_chunk: int, idle_chunk: int = 0
    ) -> None:
        self.pages = pages
        self.limit(max_batch, prompt_chunk, idle_chunk)
        self.arrivals: deque[Call] = deque()  # the one thing that any thread may add to
        self.running: list[Request] = []  # oldest first
        self.steps = 0
        self._queue: deque[Call] = deque()  # those with waiting requests
        self._halved: tuple[int, int] | None = None  # the most requests and tokens, after a failure
        self._failed_at = 0

    def limit(self, max_batch: int, prompt_chunk: int, idle_chunk: int = 0) -> None:
        """A step with nothing but prompts may have `idle_chunk` tokens, if that is more."""
        self._max_batch, self._prompt_chunk, self._idle_chunk = max_batch, prompt_chunk, idle_chunk

    @property
    def _is_full(self) -> bool:
        most = min(self._max_batch, self._halved[0]) if self._halved else self._max_batch
        return len(self.running) >= most

    def plan(self) -> Step:
        """The next step, with pages for all its tokens."""
        self.steps += 1
        ready = []
        for request in self.running[:]:
            is_with_caller = request.logits is not None  # read first: that thread may end it
            if request.is_done or request.call.is_closed:
                self._remove(request)
            elif is_with_caller or self._rests(request.call):
                continue
            elif self.pages.are_outdated(request, len(request.tokens)):
                self._evict(request)
            else:
                ready.append(request)
        if not self.running:
            self.pages.let_grow()
        if self.steps - self._failed_at > SMALL_STEPS:
            self._halved = None
        while self.arrivals:
            self._queue.append(self.arrivals[0])
            self.arrivals.popleft()
        if self._queue:
            self._admit(ready)

        prompts = [request for request in ready if len(request.tokens) - request.computed > 1]
        chunks = self._chunks(prompts, len(ready) - len(prompts)) if prompts else {}
        step: Step = []
        for request in ready:  # which loses its last ones to eviction
            if wanted := chunks.get(request, 1):
                count = self.pages.reserve(request, wanted) or self._make_room(
                    request, wanted, ready
                )
                if count:
                    step.append((request, count))
        return step

    def repeat(self, step: Step) -> bool:
        """While a step runs: whether the next is one more token of each, and if so takes pages."""
        if len(step) < len(self.running) or self.arrivals or (self._queue and not self._is_full):
            return False
        for request, count in step:
            call, length = request.call, len(request.tokens)
            goes_on = count == 1 and request.computed == length and length + 1 < request.longest
            if not goes_on or request.is_done or call.is_closed or self._rests(call):
                return False
            if self.pages.are_outdated(request, length + 1) or not self.pages.reserve_spare(
                request
            ):
                return False
        self.steps += 1
        return True

    def fail(self, step: Step, error: Exception) -> bool:
        """Halves the next steps, or else gives the step's request the error and returns True."""
        tokens = sum(count for _, count in step)
        if len(step) > 1 or tokens > FEWEST_TOKENS:
            self._halved = max(len(step) // 2, 1), max(tokens // 2, FEWEST_TOKENS)
            self._failed_at = self.steps
            return False
        request, self._halved = step[0][0], None
        request.fail(error)
        request.call.tell(request, self.steps)
        return True

    def restart(self) -> None:
        """After a step that did not finish: forgets the cache, and has everything wait again."""
        for request in reversed(self.running):
            request.call.tell(request, self.steps)
            if (
                not request.finish_reason(len(request.tokens))
                and request not in request.call.waiting
            ):
                self._put_back(request)
        self.running.clear()
        for pool in self.pages.pools:
            pool.clear()

    def _rests(self, call: Call) -> bool:
        return bool(call.news) and self.steps - call.unread_since > LOOKAHEAD

    def _admit(self, ready: list[Request]) -> None:
        """Starts each call's next request in turn, until one does not fit."""
        passed = 0
        while passed < len(self._queue):
            call = self._queue[0]
            while call.waiting and (call.is_closed or call.waiting[0].is_done):
                call.waiting.popleft()
            if not call.waiting:
                self._queue.popleft()
                continue
            request = call.waiting[0]
            if request.logits is not None or request.is_done or self._rests(call):
                passed += 1
                self._queue.rotate(-1)
            elif self._start(request, ready):
                passed = 0
                self._queue.rotate(-1)
            elif idle := [r for r in self.running if not ready or self._is_idle(r, ready)]:
                self._evict(idle[-1])
            else:
                return

    def _is_idle(self, request: Request, ready: list[Request]) -> bool:
        return self._rests(request.call) and request not in ready

    def _start(self, request: Request, ready: list[Request]) -> bool:
        if self._is_full:
            return False
        self.pages.open(request)
        self.pages.reuse(request)
        if self.running and not self.pages.have_room_for([*ready, request]):
            self.pages.close(request)
            if not request.was_evicted:
                request.reused_tokens = 0
            return False
        self.running.append(request)
        ready.append(request.call.waiting.popleft())
        return True

    def _chunks(self, prompts: list[Request], others: int) -> dict[Request, int]:
        """How many tokens of each prompt run beside `others` single tokens."""
        needs, under_way = {}, set()
        for request in prompts:
            self.pages.reuse(request)
            key = self.pages.next_key(request)
            # It waits for a page that an older one is computing, and then shares it.
            needs[request] = 0 if key in under_way else len(request.tokens) - request.computed
            if key is not None:
                under_way.add(key)

        room = max(self._prompt_chunk - others, (self._prompt_chunk + 1) // 2)
        room = room if others else max(room, self._idle_chunk)
        room = min(room, self._halved[1]) if self._halved else room
        spare = room // 2  # with which short prompts may pass a long one
        chunks = {}
        for request, need in needs.items():
            if need <= spare:
                chunks[request], spare, room = need, spare - need, room - need
        for request, need in needs.items():
            if request not in chunks:
                chunks[request] = min(need, room)
                room -= chunks[request]
        return chunks

    def _make_room(self, request: Request, wanted: int, ready: list[Request]) -> int:
        """Evicts those that are not ready, and then younger ones, until a token fits."""
        count = 0
        while not count:
            if idle := [other for other in self.running if other not in ready]:
                self._evict(idle[-1])
            elif ready[-1] is not request:
                self._evict(ready.pop())
            else:
                if len(ready) == 1:
                    message = f"there is no memory for a cache of {len(request.tokens)} tokens"
                    request.fail(MemoryError(message))
                    request.call.tell(request, self.steps)
                return 0
            count = self.pages.reserve(request, wanted)
        return count

    def _remove(self, request: Request) -> None:
        self.pages.close(request)
        self.running.remove(request)

    def _evict(self, request: Request) -> None:
        self._put_back(request)
        self._remove(request)

    def _put_back(self, request: Request) -> None:
        call, request.was_evicted = request.call, True
        if call not in self._queue:
            self._queue.appendleft(call)
        call.waiting.appendleft(request)
