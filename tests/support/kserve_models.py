"""Serves model.joblib on KServe's Python server. It runs in the peer's own environment."""

import grpc
import joblib
import kserve
import pandas as pd
import uvicorn
from kserve.errors import InferenceError
from kserve.utils.utils import get_predict_input, get_predict_response


class FunctionModel(kserve.Model):
    def __init__(self, name, function, inputs=()):
        super().__init__(name)
        self.function, self.inputs, self.ready = function, list(inputs), True

    def get_input_types(self):
        return self.inputs

    def predict(self, payload, headers=None):
        try:
            result = self.function(get_predict_input(payload))
        except ValueError as error:  # as KServe's own scikit-learn server reports it
            raise InferenceError(str(error)) from error
        return get_predict_response(payload, result, self.name)


class LoopbackConfig(uvicorn.Config):
    """Binds to loopback, since KServe has no address setting and would bind all interfaces."""

    def __init__(self, app, **settings):
        super().__init__(app, **settings | {"host": "127.0.0.1"})


def create_loopback_grpc_server(*arguments, create_server=grpc.aio.server, **settings):
    """Return a gRPC server that binds to loopback, for the same reason as `LoopbackConfig`."""
    server = create_server(*arguments, **settings)
    add_port = server.add_insecure_port
    server.add_insecure_port = lambda address: add_port(f"127.0.0.1:{address.rpartition(':')[2]}")
    return server


def predict_by_class(rows):
    """Return the classes in reverse order, so that only their names identify the columns."""
    return pd.DataFrame(model.predict_proba(rows), columns=model.classes_).iloc[:, ::-1]


if __name__ == "__main__":
    uvicorn.Config, grpc.aio.server = LoopbackConfig, create_loopback_grpc_server
    model = joblib.load("model.joblib")
    pixels = {"name": "pixels", "datatype": "FP32", "shape": [-1, 3, -1, -1]}
    kserve.ModelServer().start(
        [
            FunctionModel("array", model.predict_proba),
            FunctionModel("frame", predict_by_class),
            FunctionModel("channels", lambda images: images.mean(axis=(2, 3)), [pixels]),
        ]
    )
