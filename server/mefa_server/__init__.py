"""The MeFA service. Install it with `mefa[server]`."""

import mefa  # noqa: F401 - it disables telemetry before any module here imports ONNX Runtime
