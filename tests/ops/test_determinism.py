"""Results and gradients keep their bits, however often they run and however the work is cut."""

import pytest
import torch

import te_softmax
from support import reference
from support.problems import SOFTMAX
from support.training import attention_problem, seeded
from te_softmax import attention


@pytest.mark.gpu
@pytest.mark.parametrize("dropout_p", [0.0, 0.2])
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "name",
    [
        *("plain", "causal", "padded", "more-queries", "top-left", "window", "size-256"),
        *("hidden-tiles", "hidden-tiles-128", "packed", "packed-causal", "packed-cross"),
    ],
)
def test_many_heads_give_the_same_bits(name, half, dropout_p):
    """A problem that fills the GPU gets larger blocks than the small ones of the other tests."""
    problem, inputs, incoming = attention_problem(name, "cuda", half)
    function = seeded(problem.function(te_softmax, dropout_p=dropout_p))
    wanted = reference.differentiated(function, inputs, incoming)
    copies = 2 * torch.cuda.get_device_properties().multi_processor_count
    *many, incoming = (torch.cat([t] * copies, 1) for t in (*inputs[:3], incoming))
    actual = reference.differentiated(function, [*many, *inputs[3:]], incoming)
    for a, b in zip(actual, wanted, strict=True):
        # Dropout numbers the heads through the batch, so only the first sequence draws alike.
        first = slice(None)
        if dropout_p:
            first = slice(1 if a.dim() == 4 else min(problem.sequences[0]))
        reference.assert_same_bits(a[first, : b.shape[1]], b[first])


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("bias", [(200, 130), (3, 1, 200, 130), (4, 200, 130), (3, 1, 1, 130)])
def test_repeats_bit_for_bit(bias, device, dtype, request):
    shapes = [(3, 4, 200, 32), (3, 2, 130, 32), (3, 2, 130, 32), bias]
    inputs = [torch.randn(shape, device=device).to(dtype) for shape in shapes]
    inputs[3], incoming = inputs[3].float(), torch.randn_like(inputs[0])

    def run():
        function = seeded(lambda q, k, v, b: attention(q, k, v, bias=b, dropout_p=0.1))
        return reference.differentiated(function, inputs, incoming)

    unordered = run()
    request.getfixturevalue("deterministic")
    first = run()
    reference.assert_same_results(first[:4], unordered[:4])
    torch.testing.assert_close(first[4], unordered[4])
    for _ in range(3):
        reference.assert_same_results(run(), first)


@pytest.mark.parametrize("name", ["everything", "shared-bias", "packed-cross"])
def test_threads_do_not_change_the_bits(name):
    problem, inputs, incoming = attention_problem(name, "cpu", torch.float32)
    function, threads = seeded(problem.function(te_softmax, dropout_p=0.1)), torch.get_num_threads()
    threaded = reference.differentiated(function, inputs, incoming)
    torch.set_num_threads(1)
    try:
        reference.assert_same_results(
            reference.differentiated(function, inputs, incoming), threaded
        )
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("name", SOFTMAX)
def test_threads_do_not_change_the_bits_of_softmax(name):
    function, inputs = SOFTMAX[name].function(te_softmax), SOFTMAX[name].inputs(torch.float32)
    threads, threaded = torch.get_num_threads(), function(*inputs)
    torch.set_num_threads(1)
    try:
        reference.assert_same_bits(function(*inputs), threaded)
    finally:
        torch.set_num_threads(threads)
