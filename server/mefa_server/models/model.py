"""Defines the interface of a trained model, and exports models to ONNX."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from scipy.special import softmax

from mefa_server.models.inference import INPUT_NAME, OnnxModel
from mefa_server.models.pool import Pool
from mefa_server.stats.arrays import Floats

_OPSETS = {"": 15, "ai.onnx.ml": 1}  # old enough for any runtime that an owner may have
_ATTRIBUTE_FIELDS = {"i": "ints", "f": "floats", "S": "strings"}  # by NumPy dtype kind
_IR_VERSION = 8  # matches opset 15; the default can be newer than ONNX Runtime supports

EXPORT_CHECK_ROWS = 200  # enough to show a broken export, and cheap for the largest model
# This fraction of the largest output allows for float32 sums in a different order.
_RELATIVE_TOLERANCE = 2e-3
# float32 rounding moves an occasional row across a split. A broken export changes most rows.
_MIN_AGREEMENT_RATE = 0.97


class GraphBuilder:
    """Collects the nodes and constants of an ONNX graph."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def add_node(
        self, operator: str, *inputs: Any, output_count: int = 1, **attributes: Any
    ) -> str:
        """Add a node, and return the name of its last output.

        Each of `inputs` is the name of a tensor, or an array that becomes a constant.
        """
        input_names = [
            value if isinstance(value, str) else self._add_constant(value) for value in inputs
        ]
        output_names = [f"node{len(self._nodes)}_{index}" for index in range(output_count)]
        # The helper would check an array's values one at a time.
        array_attributes = {
            key: value for key, value in attributes.items() if isinstance(value, np.ndarray)
        }
        other_attributes = {
            key: value for key, value in attributes.items() if key not in array_attributes
        }
        self._nodes.append(
            node := helper.make_node(operator, input_names, output_names, **other_attributes)
        )
        for name, array in array_attributes.items():
            field = _ATTRIBUTE_FIELDS[array.dtype.kind]
            node.attribute.add(name=name, type=field.upper(), **{field: array.tolist()})
        return output_names[-1]

    def build_model(self, result: str, input_size: int, output_size: int) -> onnx.ModelProto:
        """Return a model whose output is the tensor `result`. The sizes are column counts."""
        output = "probabilities" if output_size > 1 else "prediction"
        graph = helper.make_graph(
            [*self._nodes, helper.make_node("Identity", [result], [output])],
            "mefa",
            [helper.make_tensor_value_info(INPUT_NAME, TensorProto.FLOAT, ["rows", input_size])],
            [helper.make_tensor_value_info(output, TensorProto.FLOAT, ["rows", output_size])],
            self._constants,
        )
        opsets = [helper.make_opsetid(*entry) for entry in _OPSETS.items()]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="mefa"
        )

    def _add_constant(self, value: Any) -> str:
        array = np.asarray(value)
        if array.dtype.kind == "f":
            array = array.astype(np.float32)
        self._constants.append(numpy_helper.from_array(array, f"constant{len(self._constants)}"))
        return str(self._constants[-1].name)


class Model(Protocol):
    """A trained model or a fixed transformation, which can be exported to ONNX."""

    def predict(self, x: Floats) -> Floats:
        """Return [row, class] probabilities or, for a regressor, one column of quantities."""

    def add_to_graph(self, graph: GraphBuilder, x: str) -> str:
        """Add the nodes of `predict` on tensor `x` to `graph`, and return their output's name."""


Trainer = Callable[[Pool, int], Model]  # training records and a seed


@dataclass(frozen=True)
class Chain:
    """A model that applies the fixed transformation `transform`, and then `head`."""

    transform: Model
    head: Model

    def predict(self, x: Floats) -> Floats:
        return self.head.predict(self.transform.predict(x))

    def add_to_graph(self, graph: GraphBuilder, x: str) -> str:
        return self.head.add_to_graph(graph, self.transform.add_to_graph(graph, x))


@dataclass(frozen=True)
class Projection:
    """A multiplication by a fixed `matrix` of shape [input, output]."""

    matrix: Floats

    def predict(self, x: Floats) -> Floats:
        return np.asarray(x @ self.matrix)

    def add_to_graph(self, graph: GraphBuilder, x: str) -> str:
        return graph.add_node("MatMul", x, self.matrix)


@dataclass(frozen=True)
class Softmax:
    """A conversion of [row, class] logits to probabilities."""

    def predict(self, x: Floats) -> Floats:
        return np.asarray(softmax(x, axis=1))

    def add_to_graph(self, graph: GraphBuilder, x: str) -> str:
        return graph.add_node("Softmax", x)


def export_onnx(model: Model, sample: Floats) -> bytes:
    """Return `model` as serialised ONNX, after checking its predictions on `sample`.

    Raises:
        RuntimeError: The export disagrees with `model` on too many rows.
    """
    native = model.predict(sample)
    graph = GraphBuilder()
    exported: onnx.ModelProto = graph.build_model(
        model.add_to_graph(graph, INPUT_NAME),
        input_size=sample.shape[1],
        output_size=native.shape[1],
    )
    serialised = exported.SerializeToString()
    tolerance = _RELATIVE_TOLERANCE * max(float(np.abs(native).max()), 1)
    is_close = np.abs(OnnxModel(serialised).predict(sample) - native).max(axis=1) < tolerance
    if is_close.mean() < _MIN_AGREEMENT_RATE:
        raise RuntimeError(
            f"The ONNX export agrees with its model on {is_close.mean():.0%} of the sample rows, "
            f"expected at least {_MIN_AGREEMENT_RATE:.0%}."
        )
    return serialised
