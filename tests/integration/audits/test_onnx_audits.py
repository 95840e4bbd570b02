"""Audits of a suspect that is an ONNX file."""

from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType
from sklearn.ensemble import RandomForestClassifier

from mefa import Verdict


def test_a_fixed_batch_with_the_labels_last_is_convicted(
    client, array_dataset, array_fingerprint, tmp_path
):
    model = RandomForestClassifier(30, random_state=0).fit(*array_dataset.release())
    exported = to_onnx(
        model, initial_types=[("x", FloatTensorType([48, 5]))], options={"zipmap": False}
    )
    exported.graph.output.reverse()
    (path := tmp_path / "model.onnx").write_bytes(exported.SerializeToString())
    result = client.audit(array_fingerprint, path)
    assert result.verdict is Verdict.TRAINED
    assert not result.message.result.looks[-1].labels_only
