"""Prompts of unequal lengths, and the tokens of their results."""

PROMPTS = [[5, 9, 200], list(range(10, 50)), [77]]


def token_ids(results):
    return [result.token_ids for result in results]
