"""Tells whether attention's queries, keys and values are what one product and `Rotate` can give."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnx_ops.ops.norm import PIECE
from onnx_ops.ops.rotate import MOST_HEAD_SIZE
from onnx_ops.passes.angles import Angles, Floats, Table
from onnx_ops.passes.parts import Norm, Projection, can_join
from onnx_ops.passes.routes import ANGLE, PARTNER, SCALE, SOURCE, Numbers, Route


@dataclass(frozen=True)
class Turn:
    """The constants and attributes of `Rotate`."""

    angles: Table
    sources: list[int]
    norms: Floats | None
    attributes: dict[str, int | float]


@dataclass(frozen=True)
class Heads:
    projections: list[Projection]  # one, or three of the same input
    turn: Turn | None  # None if their results need nothing more


def find_heads(routes: Sequence[Route], angles: Angles) -> Heads | None:
    """`routes` lead to q, k and v as `[batch, tokens, heads, size]`."""
    q, k, v = routes
    projections = list({route.start: route.projection for route in routes}.values())
    found = [route.columns() for route in routes]
    columns = [facts for facts in found if facts is not None]
    if len(columns) < 3 or len(projections) == 2 or not can_join(projections):
        return None
    firsts = np.cumsum([0, *(p.columns for p in projections)])
    sources = np.concatenate(
        [facts[SOURCE] - 1 + firsts[i % len(projections)] for i, facts in enumerate(columns)]
    )
    if (
        v.norm
        or v.angles
        or len(sources) != firsts[-1]
        or any((c[SOURCE] < 1).any() for c in columns)
    ):
        return None
    if not (q.norm or k.norm or q.angles or k.angles) and (sources == np.arange(firsts[-1])).all():
        return Heads(projections, None)
    turn = _turn(q, k, np.hstack(columns[:2]), sources, angles)
    return Heads(projections, turn) if turn else None


def _turn(q: Route, k: Route, facts: Numbers, sources: Numbers, angles: Angles) -> Turn | None:
    """`facts` are those of q and k side by side, and `sources` those of v too."""
    size = q.facts.shape[-1]
    if size % PIECE or size > MOST_HEAD_SIZE or len(sources) % size:
        return None
    columns, heads = np.arange(size), sources.reshape(-1, size)
    if (heads != heads[:, :1] // size * size + columns).any() or not _are_rms_norms(q.norm, k.norm):
        return None

    facts = facts.reshape(4, -1, size)
    turned = int(np.count_nonzero(facts[ANGLE, 0]))
    interleaved = bool(turned and -facts[PARTNER, 0, 0] == facts[SOURCE, 0, 1])
    reach = 1 if interleaved else max(turned // 2, 1)
    partners = np.where(columns // reach % 2, facts[SOURCE] - reach, -(facts[SOURCE] + reach))
    wanted = {
        SCALE: (1 + columns) * (q.norm is not None),
        PARTNER: partners * (columns < turned),
        ANGLE: (1 + columns) * (columns < turned),
    }
    if turned % (2 * PIECE) or any((facts[fact] != each).any() for fact, each in wanted.items()):
        return None
    table, of_keys = (angles.table(route.angles or (), interleaved) for route in (q, k))
    if not table or not of_keys or any(map(operator.is_not, table, of_keys)):
        return None

    attributes: dict[str, int | float] = {"interleaved": int(interleaved)}
    attributes |= {"q_heads": q.facts.shape[-2], "k_heads": k.facts.shape[-2]}
    norms = None
    if q.norm and k.norm:
        norms, attributes["epsilon"] = np.vstack([q.norm.weights, k.norm.weights]), q.norm.epsilon
    return Turn(table, (heads[:, 0] // size).tolist(), norms, attributes)


def _are_rms_norms(q: Norm | None, k: Norm | None) -> bool:
    """Or both none."""
    if q is None or k is None:
        return q is k
    is_rms = all(not norm.centred and len(norm.weights) == 1 for norm in (q, k))
    return is_rms and (q.epsilon, q.weights.shape) == (k.epsilon, k.weights.shape)
