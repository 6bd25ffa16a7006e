"""The scheduler and the pools, around a model that shows any wrong page.

Its cache holds a hash of all the tokens up to each slot, and its next token depends on every slot
that it may see.
"""

import random
from array import array

import numpy as np
import pytest

from onnx_ops.generation.engine import Engine
from onnx_ops.generation.pages import Pages, Pool
from onnx_ops.generation.request import Call, Request
from onnx_ops.generation.sampling import Sampling
from onnx_ops.generation.scheduler import Scheduler

PAGE, VOCABULARY = 4, 3


def answer(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(hash(tuple(tokens)) % VOCABULARY)
    return tokens[len(prompt) :]


class Model:
    survives_fork = True

    def __init__(self, windows, memory):
        self.windows, self.memory, self.slots = windows, memory, [{} for _ in windows]
        self.tokens_run, self.largest_step, self.fails = 0, 0, lambda: False
        self.repeater, self.repeats, self.refuses = self, 0, lambda step: False

    def resize(self, pages):
        if pages > self.memory:
            raise MemoryError

    def start(self, step):
        self.rows = [(request, request.tokens.tolist(), count) for request, count in step]
        self.results = [self.run(self.rows)]

    def finish(self):
        if self.fails():
            raise KeyboardInterrupt
        return self.results.pop(0), {}

    def repeat(self, step):
        self.repeats += 1
        pairs = zip(self.rows, *self.results, strict=True)
        self.rows = [(request, [*tokens, pick], 1) for (request, tokens, _), pick in pairs]
        self.results.append(self.run(self.rows))
        return True

    def run(self, step):
        if self.refuses(step):
            raise RuntimeError("the step failed")
        self.tokens_run += sum(count for *_, count in step)
        self.largest_step = max(self.largest_step, len(step))
        writes = []
        for request, tokens, count in step:
            start = request.computed
            for window, slots, row in zip(self.windows, self.slots, request.pages, strict=True):
                for t in range(0 if window is None else max(start - window, 0), start + count):
                    place, value = (row[t // PAGE], t % PAGE), hash(tuple(tokens[: t + 1]))
                    assert place[0] >= 0
                    if t < start:
                        assert slots[place] == value
                    else:
                        writes.append((slots, place, value))
        assert len({(id(slots), place) for slots, place, _ in writes}) == len(writes)
        for slots, place, value in writes:
            slots[place] = value
        return [hash(tuple(tokens)) % VOCABULARY for _, tokens, _ in step]

    def forget(self):
        for slots in self.slots:
            slots.clear()


def new_engine(windows=(None,), limit=100, batch=8, chunk=16, reuses=True, kept=None, memory=10**6):
    model = Model(windows, memory)
    pools = [Pool(window, limit, kept or limit, 2, model.resize) for window in windows]
    return Engine(Scheduler(Pages(pools, PAGE, reuses=reuses), batch, chunk), model)


def start(engine, prompts, count, ends=()):
    call = Call(Sampling(), np.random.SeedSequence(0), ends)
    call.waiting += (Request(call, i, array("i", p), count) for i, p in enumerate(prompts))
    return list(call.waiting), engine.serve(call)


def run(engine, prompts, count):
    requests, changes = start(engine, prompts, count)
    while not all(request.is_done for request in requests):
        next(changes)
    changes.close()
    return requests


def new_tokens(request):
    return request.tokens[request.prompt_length :].tolist()


def assert_every_page_is_back(engine):
    engine._step()
    assert engine.scheduler.plan() == [] and not engine.scheduler.running
    for pool in engine.scheduler.pages.pools:
        assert pool.held == 0 and pool.size <= pool.limit
        assert sorted([*pool._free, *pool._unused]) == list(range(pool.size))


@pytest.mark.parametrize("block", range(5))
def test_random_arrivals_cancellations_interrupts_and_pools(seed, block):
    draw = random.Random(5 * seed + block)
    windows = draw.choice([(None,), (0,), (5,), (8,), (None, 3), (2, 9)])
    batch, limit = draw.choice([1, 2, 5, 32]), draw.choice([1, 2, 3, 4, 6, 12, 100])
    chunk, reuses, kept = (
        draw.choice([1, 2, 7, 16, 99]),
        draw.random() < 0.8,
        draw.randint(1, limit),
    )
    engine = new_engine(windows, limit, batch, chunk, reuses, kept)
    engine.runner.repeater = draw.choice([None, engine.runner])
    if draw.random() < 0.3:
        engine.runner.fails = lambda: draw.random() < 0.02
    most = min(engine.scheduler.pages.most_tokens() or 60, 60)
    stems = [[draw.randrange(VOCABULARY) for _ in range(most)] for _ in range(2)]
    calls, arrivals, finished = [], 12, 0
    while calls or arrivals:
        if arrivals and (not calls or draw.random() < 0.1):
            arrivals, count = arrivals - 1, draw.randint(1, min(most, 30))
            lengths = [draw.randint(1, most + 1 - count) for _ in range(draw.randint(1, 4))]
            prompts = [[*draw.choice(stems)[: n - 1], draw.randrange(VOCABULARY)] for n in lengths]
            calls.append((prompts, count, *start(engine, prompts, count)))
        prompts, count, requests, changes = call = draw.choice(calls)
        try:
            for _ in range(draw.choice([1, 1, 40])):
                if not all(request.is_done for request in requests):
                    assert next(changes).error is None
        except KeyboardInterrupt:
            calls.remove(call)
            continue
        is_done = all(request.is_done for request in requests)
        if is_done or draw.random() < 0.02:
            changes.close()
            calls.remove(call)
            finished += is_done
            for prompt, request in zip(prompts, requests, strict=True):
                so_far = count if is_done else len(new_tokens(request))
                assert new_tokens(request) == answer(prompt, so_far)
                assert request.reused_tokens < len(prompt) and (reuses or not request.reused_tokens)
    engine.runner.fails = lambda: False
    assert new_tokens(run(engine, [[1]], 1)[0]) == answer([1], 1)
    assert engine.runner.largest_step <= batch
    assert_every_page_is_back(engine)


def test_a_prefix_that_arrives_many_times_at_once_is_computed_once():
    engine, shared = new_engine(), [1, 2, 0, 1] * 10
    requests = run(engine, [[*shared, n % 3, n // 3] for n in range(6)], 1)
    assert engine.runner.tokens_run == 40 + 6 * 2
    assert [request.reused_tokens for request in requests] == [0] + [40] * 5


def test_the_oldest_unused_pages_go_first():
    engine = new_engine(limit=7)
    a, b, c = ([n] * 9 for n in range(3))  # each leaves two full pages, and needs a third to run
    reused = [run(engine, [p], 1)[0].reused_tokens for p in (a, b, c, a, [1, 2] * 4 + [0], a, c, b)]
    assert reused == [0, 0, 0, 8, 0, 8, 8, 0]


def test_a_prefix_loses_its_end_before_its_start():
    engine, long = new_engine(limit=6), [1] * 21
    run(engine, [long], 1)
    run(engine, [[2] * 9], 1)
    assert run(engine, [long], 1)[0].reused_tokens == 12


def test_a_window_needs_a_few_pages_at_any_length():
    engine, prompt = new_engine(windows=(6,), limit=3), [1, 0, 2] * 40
    assert engine.scheduler.pages.most_tokens() is None
    (request,) = run(engine, [prompt], 50)
    assert new_tokens(request) == answer(prompt, 50) and engine.runner.tokens_run == 169


def test_a_chat_is_reused_though_its_start_has_left_the_window():
    engine = new_engine(windows=(6,), limit=5)
    (first,) = run(engine, [[1, 0, 2] * 40], 9)
    assert run(engine, [[*first.tokens, 1, 1]], 1)[0].reused_tokens == 128


def test_the_pool_grows_only_for_running_requests():
    engine = new_engine(limit=1000, kept=2)
    for n in range(50):
        run(engine, [[n % 3, n // 3 % 3, n // 9 % 3, 1] * 3], 1)
    assert engine.scheduler.pages.pools[0].size == 4


def test_without_memory_only_the_request_that_cannot_run_alone_fails():
    engine = new_engine(memory=4)
    small, large, other = run(engine, [[1] * 9, [2] * 30, [0] * 9], 5)
    assert isinstance(large.error, MemoryError)
    assert [new_tokens(r) for r in (small, other)] == [answer([n] * 9, 5) for n in (1, 0)]
    assert_every_page_is_back(engine)


def test_the_pool_grows_again_once_memory_is_back():
    engine = new_engine(memory=0)
    assert isinstance(run(engine, [[2] * 30], 5)[0].error, MemoryError)
    engine.runner.memory = 100
    assert engine.scheduler.pages.most_tokens() == 100 * PAGE
    assert new_tokens(run(engine, [[2] * 30], 5)[0]) == answer([2] * 30, 5)


@pytest.mark.filterwarnings("ignore:a step failed")
def test_only_the_requests_that_fail_their_steps_get_the_error(seed):
    draw = random.Random(seed)
    engine = new_engine(limit=1000, batch=draw.choice([1, 3, 32]), chunk=draw.choice([7, 500]))
    engine.runner.repeater = draw.choice([None, engine.runner])
    prompts = [draw.choices(range(VOCABULARY), k=draw.randint(1, 200)) for _ in range(12)]
    calls = [start(engine, [prompt], 20) for prompt in prompts]
    bad = {r: r.prompt_length + draw.randrange(19) for (r,), _ in draw.sample(calls, 3)}
    most_rows, most_tokens = draw.choice([2, 99]), draw.choice([64, 9999])
    engine.runner.refuses = lambda step: (
        any(request.computed + count >= bad.get(request, 9999) for request, _, count in step)
        or len(step) > most_rows
        or sum(count for *_, count in step) > most_tokens
    )
    while waiting := [changes for (request,), changes in calls if not request.is_done]:
        next(draw.choice(waiting))
    for prompt, ((request,), _) in zip(prompts, calls, strict=True):
        assert isinstance(request.error, RuntimeError) == (request in bad)
        count = bad[request] - len(prompt) if request in bad else 20
        assert count - 1 <= len(new_tokens(request)) <= count
        assert new_tokens(request) == answer(prompt, len(new_tokens(request)))
        assert request in bad or request.finish_reason(len(request.tokens))
    assert_every_page_is_back(engine)


def test_steps_grow_again_after_a_failure(monkeypatch):
    monkeypatch.setattr("onnx_ops.generation.scheduler.SMALL_STEPS", 10)
    engine, failures, prompts = new_engine(), [True], [[n % 3] for n in range(8)]
    engine.runner.refuses = lambda _: failures and failures.pop()
    with pytest.warns(UserWarning, match="run again in smaller ones: the step failed"):
        assert not any(request.error for request in run(engine, prompts, 3))
    assert engine.runner.largest_step == 4
    run(engine, prompts, 20)
    assert engine.runner.largest_step == 8


def test_a_call_of_many_prompts_does_not_keep_another_waiting():
    engine = new_engine(batch=2)
    many, changes = start(engine, [[n % 3] for n in range(100)], 2)
    next(changes)
    run(engine, [[2, 2]], 2)
    assert sum(request.is_done for request in many) <= 6


def test_steps_are_larger_only_while_no_answer_is_under_way():
    scheduler = Scheduler(Pages([], 1, reuses=False), 8, 16, idle_chunk=100)

    def step_after(*lengths):
        call = Call(Sampling(), np.random.SeedSequence(0), ())
        call.waiting += [Request(call, 0, array("i", [1] * length), 5) for length in lengths]
        scheduler.arrivals.append(call)
        return scheduler.plan()

    step = step_after(40, 200)
    assert [count for _, count in step] == [40, 60]
    for request, count in step:
        scheduler.pages.advance(request, count)
    step[0][0].add(7, None)
    assert [count for _, count in step_after()] == [1, 15]


def test_a_stream_that_nobody_reads_stops_and_gives_way():
    engine = new_engine(batch=1, limit=30)
    (idle,), changes = start(engine, [[1]], 100)
    next(changes)
    assert new_tokens(run(engine, [[2]], 100)[0]) == answer([2], 100)
    assert len(idle.tokens) < 25
    while not idle.is_done:
        next(changes)
    assert new_tokens(idle) == answer([1], 100)


def test_a_step_that_was_started_past_an_end_token_adds_nothing():
    engine, prompts = new_engine(), [[n % 3, n // 3] for n in range(8)]
    requests, changes = start(engine, prompts, 30, ends={0})
    while not all(request.is_done for request in requests):
        next(changes)
    wanted = [answer(prompt, 30) for prompt in prompts]
    assert list(map(new_tokens, requests)) == [new[: new.index(0) + 1] for new in wanted]
    assert engine.runner.repeats > 0
    assert_every_page_is_back(engine)
