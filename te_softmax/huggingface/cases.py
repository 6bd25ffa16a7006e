"""The inputs that break exports, which `verify` runs."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from onnx_ops.artifact.manifest import GENERATION, Manifest

_CHUNK = 512
GENERATED = "generation"  # the case that runs on pages, with the checkpoint's repetition penalty
PLAIN = "no padding"  # the case that shows how far quantised weights move the results


@dataclass(frozen=True)
class Case:
    """A padded batch. A decoder takes it in pieces that end at `ends`, and is compared at each."""

    name: str
    tokens: Tensor
    real: Tensor
    ends: list[int]


def cases_for(manifest: Manifest, longest: int | None) -> list[Case]:
    """With no `longest`, only the few short ones that a quick check runs."""
    random = torch.Generator().manual_seed(0)
    width, steps = min(28, manifest.longest_unshifted), 3 * (manifest.task == GENERATION)
    prompt = max(width - steps, 1)
    place, sizes = torch.arange(width), torch.tensor([[prompt], [prompt // 2 + 1], [1]])
    follows = place >= prompt

    def case(name: str, real: Tensor, *ends: int) -> Case:
        tokens = torch.randint(manifest.vocab_size, real.shape, generator=random)
        first_step = max(real.shape[1] - steps, 1)
        cuts = {
            *(end for end in ends if 0 < end < first_step),
            *range(first_step, real.shape[1] + 1),
        }
        return Case(name, tokens, real, sorted(cuts))

    left = place >= prompt - sizes
    cases = [
        case("left padding", left),
        case("right padding", (place < sizes) | follows),
        case("one token, empty past" if steps else "one token", torch.ones(1, 1, dtype=torch.bool)),
    ]
    if steps:
        cases.append(case("chunked prompt", left, 1, 3, prompt - 2))
    if longest is not None:
        length = min(longest, manifest.max_positions)
        cases += [
            case("holes in the mask", ((place + sizes) % 3 > 0) | follows | (place == prompt - 1)),
            case("batch 1", torch.ones(1, width, dtype=torch.bool)),
            case(
                f"{length} tokens",
                torch.ones(1, length, dtype=torch.bool),
                *range(0, length, _CHUNK),
            ),
        ]
    if manifest.weights:
        cases.insert(0, case(PLAIN, torch.ones(16, width, dtype=torch.bool)))
    if steps:
        cases.append(generated := case(GENERATED, left))
        going_on = (token for token in itertools.count() if token not in manifest.eos_token_ids)
        generated.tokens[:, prompt:] = next(going_on) % manifest.vocab_size
    return cases


def is_allowed(case: Case, padding: str) -> bool:
    """Whether the folder takes this case's padding."""
    changes = case.real.int().diff()
    starts, stops = (changes > 0).sum(1), (changes < 0).sum(1)
    faults = {"left": stops, "right": starts, "ends": starts + case.real[:, 0] > 1}
    return padding not in faults or not faults[padding].any()
