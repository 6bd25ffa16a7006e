"""Prompts of unequal lengths, the tokens of their results, and a look inside a generator."""

import numpy as np

PROMPTS = [[5, 9, 200], list(range(10, 50)), [77]]


def token_ids(results):
    return [result.token_ids for result in results]


def random_prompt(length, seed):
    return np.random.default_rng(seed).integers(0, 256, length).tolist()


def pages_of(generator):
    return generator._engine.scheduler.pages


def held_pages(generator):
    """Once the scheduler has seen that requests have ended."""
    engine = generator._engine
    if all(r.is_done or r.call.is_closed for r in engine.scheduler.running):
        while engine.scheduler.running:
            engine._step()
    return sum(pool.held for pool in pages_of(generator).pools)


def record_steps(generator):
    """A list that gets each step from now on, as pairs of a prompt's length and its tokens run."""
    steps, runner = [], generator._engine.runner
    start, repeat = runner.start, runner.repeat

    def recorded(step):
        steps.append([(request.prompt_length, count) for request, count in step])
        start(step)

    def repeated(step):
        if is_queued := repeat(step):
            steps.append(steps[-1])
        return is_queued

    runner.start, runner.repeat = recorded, repeated
    return steps


def forcing(tokens):
    """A logits processor that makes the model write these."""
    return lambda new, logits: np.where(np.arange(len(logits)) == tokens[len(new)], 0, -np.inf)
