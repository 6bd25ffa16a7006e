"""`fuse` on ONNX's Attention operator, with the onnx package's own test cases."""

import functools
import warnings

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx.backend.test.case.node import collect_testcases

import onnx_ops
from support.paths import open_session


@functools.cache
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = collect_testcases("Attention")
    return [case for case in found if "expanded" not in case.name]


def is_wanted(case):
    types = {value.type.tensor_type.elem_type for value in case.model.graph.input}
    return onnx.TensorProto.BFLOAT16 not in types and len(case.model.graph.node[0].output) < 4


def with_dynamic_axes(model):
    for value in (*model.graph.input, *model.graph.output):
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            dim.dim_param = f"{value.name}{axis}"
    return model


def is_half(case):
    return case.model.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16


def test_there_are_enough_cases():
    assert sum(map(is_wanted, cases())) >= 60


@pytest.mark.parametrize("half", [False, True], ids=["fp32", "fp16"])
@pytest.mark.parametrize("library", [True, False], ids=["library", "stock"])
@pytest.mark.parametrize("dynamic", [False, True], ids=["fixed", "dynamic"])
def test_onnx_cases(half, library, dynamic, device):
    wanted = [case for case in cases() if is_wanted(case) and is_half(case) == half]
    assert wanted
    for case in wanted:
        model, outcomes = onnx.ModelProto(), []
        model.CopyFrom(case.model)
        model.ir_version = 10
        model = onnx_ops.fuse(
            with_dynamic_axes(model) if dynamic else model, report=outcomes.append
        )
        assert outcomes[0].fused, f"{case.name}: {outcomes[0]}"
        onnx.checker.check_model(model)
        assert ("", "Attention") not in {(node.domain, node.op_type) for node in model.graph.node}
        session, before = (
            open_session(model.SerializeToString(), device, library=library),
            onnx_ops.kernel_launches(),
        )
        for inputs, outputs in case.data_sets:
            feeds = {value.name: x for value, x in zip(model.graph.input, inputs, strict=True)}
            for actual, right in zip(session.run(None, feeds), outputs, strict=True):
                np.testing.assert_allclose(
                    actual, right, case.rtol, case.atol, err_msg=case.name, strict=True
                )
        assert (onnx_ops.kernel_launches() != before) == library


def test_a_node_that_gives_its_scores_is_left_alone():
    case, outcomes = next(c for c in cases() if len(c.model.graph.node[0].output) == 4), []
    assert onnx_ops.fuse(case.model, report=outcomes.append).graph.node[0].domain == ""
    assert [outcome.reason for outcome in outcomes] == ["it also gives out its scores"]


def test_axes_of_minus_one_vary():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 23]>
    g (float[1, 2, t, 8] x) => (float[1, 2, t, 8] y) {
      a = Attention(x, x, x) sizes = Shape(x) axis = Constant<value_int = 2>()
      keys = Gather(sizes, axis) count = Cast<to = 1>(keys) y = Div(a, count)
    }""")
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[2].dim_value = -1
    session = open_session(onnx_ops.fuse(model).SerializeToString(), "cpu", library=True)
    np.testing.assert_allclose(session.run(None, {"x": np.ones((1, 2, 5, 8), np.float32)})[0], 0.2)
