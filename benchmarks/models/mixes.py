"""What a service asks of a `Generator`, on either device. Times are in microseconds.

No prompt is given twice, so nothing is reused unless a case says so.
"""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from harness.timing import wall_us
from onnx_ops import Generator

_RANDOM = np.random.default_rng(0)
Times = dict[str, float]


def prompts(*lengths: int) -> list[list[int]]:
    return [_RANDOM.integers(100, 40000, length).tolist() for length in lengths]


def uneven(generator: Generator, lengths: list[int], repeats: int) -> Times:
    """The first tokens of uneven prompts, and of as many tokens in prompts of one length."""
    even = [sum(lengths) // len(lengths)] * len(lengths)
    calls = {
        "uneven": lambda: generator.generate(prompts(*lengths), max_new_tokens=1),
        "even": lambda: generator.generate(prompts(*even), max_new_tokens=1),
    }
    return wall_us(calls, repeats)


def threads(generator: Generator, new_tokens: int, count: int = 8) -> Times:
    def stream(given: list[list[int]]) -> None:
        tokens = generator.stream(given, max_new_tokens=new_tokens)
        assert sum(1 for _ in tokens) == new_tokens * len(given)

    with ThreadPoolExecutor(count) as pool:
        calls = {
            "threads": lambda: list(pool.map(stream, ([p] for p in prompts(*[40] * count)))),
            "batch": lambda: stream(prompts(*[40] * count)),
        }
        return wall_us(calls, 5)


def fifth_turn(generators: dict[str, Generator], chats: int) -> Times:
    """The time to the first token of a message of 30, after four turns of 470 and 30."""
    times: dict[str, list[float]] = {name: [] for name in generators}
    for _ in range(chats + 1):  # the first only warms up
        messages, reuses = prompts(470, 470, 470, 470, 30), set()
        for name, generator in generators.items():
            history: list[int] = []
            for message in messages[:-1]:
                history += message
                history += generator.generate([history], max_new_tokens=30)[0].token_ids
            assert len(history) == 2000
            start = time.perf_counter()
            (result,) = generator.generate([history + messages[-1]], max_new_tokens=1)
            times[name].append(time.perf_counter() - start)
            reuses.add(result.reused_tokens > 1900)
        assert reuses == {True, False}
    return {name: 1e6 * statistics.median(samples[1:]) for name, samples in times.items()}
