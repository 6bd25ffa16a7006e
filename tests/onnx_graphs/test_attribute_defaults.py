"""A node that lacks an attribute means the table's default, so a new one breaks no old file."""

import numpy as np
import onnx
import pytest

import onnx_ops
from onnx_ops.ops import table
from support.graphs import handmade, node_inputs
from support.paths import open_session

OP_TYPES = [name for name, (op, given) in table.VARIANTS.items() if given in ((), op.optional)]


@pytest.mark.parametrize("library", [False, True], ids=["stock", "library"])
@pytest.mark.parametrize("op_type", OP_TYPES)
def test_a_node_without_attributes_has_the_defaults(op_type, library, device):
    inputs = list(node_inputs(op_type).values())
    lacking = dict.fromkeys(table.VARIANTS[op_type][0].neutral)

    def run(device, library, **changes):
        model = handmade(op_type, inputs, **changes)
        if not library:
            model = onnx_ops.inline(onnx.load_from_string(model)).SerializeToString()
        session = open_session(model, device, library=library)
        return session.run(None, {f"x{i}": t.numpy() for i, t in enumerate(inputs)})

    for actual, wanted in zip(run(device, library, **lacking), run(device, library), strict=True):
        np.testing.assert_array_equal(actual, wanted)
    for actual, wanted in zip(run("cpu", library, **lacking), run("cpu", False), strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-5)


@pytest.mark.parametrize("op_type", [t for t, (_, given) in table.VARIANTS.items() if not given])
def test_another_operators_attribute_is_refused(op_type):
    everyones = {
        k: v for operator, _ in table.VARIANTS.values() for k, v in operator.neutral.items()
    }
    for name in everyones.keys() - table.VARIANTS[op_type][0].neutral.keys():
        model = handmade(op_type, [*node_inputs(op_type).values()], **{name: everyones[name]})
        with pytest.raises(Exception, match=f"{op_type} has no attribute '{name}'"):
            open_session(model, "cpu", library=True)
        with pytest.raises(ValueError, match=f"{op_type} has no attribute '{name}'"):
            onnx_ops.inline(onnx.load_from_string(model))
