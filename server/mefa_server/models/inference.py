"""Runs an exported model. Every export maps a float32 `x` of [rows, inputs] to one output."""

import numpy as np
import onnxruntime

from mefa_server.stats.arrays import Floats

INPUT_NAME = "x"
_LOG_SEVERITY_ERROR = 3  # ONNX Runtime logs only errors at this level.


class OnnxModel:
    """A serialised ONNX model that runs on one CPU thread."""

    def __init__(self, serialised: bytes) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = _LOG_SEVERITY_ERROR
        self._session = onnxruntime.InferenceSession(
            serialised, options, providers=["CPUExecutionProvider"]
        )

    def predict(self, x: Floats) -> Floats:
        """Return the model's output for `x`, which has the shape [row, input]."""
        return np.asarray(self._session.run(None, {INPUT_NAME: np.asarray(x, np.float32)})[0])
