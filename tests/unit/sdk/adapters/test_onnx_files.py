"""ONNX files as converters write them. Endpoints share how inputs are fed and outputs are found."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from onnx import TensorProto, helper
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import mefa
from mefa import OnnxFile
from mefa._adapters.suspect import build_suspect
from mefa.cli.options import load_suspect
from tests.support.data import CLASSES, make_arrays, make_customers

COLOUR = np.arange(2 * 4 * 5 * 3).reshape(2, 4, 5, 3)
CHANNELS_FIRST = COLOUR.transpose(0, 3, 1, 2)
GREY = COLOUR[..., 0]


@pytest.fixture
def save_model(tmp_path):
    def write_model(model):
        (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
        return path

    return write_model


@pytest.fixture
def save_identity_model(save_model):
    """Makes a file whose output "out_NAME" is its input NAME, unchanged."""

    def write_identity_model(shapes, element=TensorProto.FLOAT):
        graph = helper.make_graph(
            [helper.make_node("Identity", [name], [f"out_{name}"]) for name in shapes],
            "echo",
            [helper.make_tensor_value_info(name, element, shape) for name, shape in shapes.items()],
            [helper.make_tensor_value_info(f"out_{name}", element, None) for name in shapes],
        )
        opsets = [helper.make_opsetid("", 15)]
        return save_model(helper.make_model(graph, opset_imports=opsets, ir_version=8))

    return write_identity_model


@pytest.mark.parametrize(
    ("records", "shape", "layout", "expected"),
    [
        (COLOUR, [None, 4, 5, 3], None, COLOUR),
        (COLOUR, [None, 3, 4, 5], None, CHANNELS_FIRST),
        (COLOUR, ["n", 3, "height", "width"], None, CHANNELS_FIRST),
        (COLOUR, [None, None, None, 3], None, COLOUR),
        (COLOUR, [1, 3, 4, 5], None, CHANNELS_FIRST),
        (COLOUR, [7, 3, 4, 5], None, CHANNELS_FIRST),
        (COLOUR, [3, 4, 5], None, CHANNELS_FIRST),
        (COLOUR, [None] * 4, "channels-first", CHANNELS_FIRST),
        (COLOUR, None, "channels-first", CHANNELS_FIRST),
        (COLOUR, [None, 60], "channels-first", CHANNELS_FIRST.reshape(2, 60)),
        (COLOUR, [None, 60], "channels-last", COLOUR.reshape(2, 60)),
        (COLOUR.reshape(2, 60), [None, 3, 4, 5], "channels-last", CHANNELS_FIRST),
        (CHANNELS_FIRST.reshape(2, 60), [None, 3, 4, 5], "channels-first", CHANNELS_FIRST),
        (CHANNELS_FIRST, [None, 4, 5, 3], None, COLOUR),
        (CHANNELS_FIRST, [None] * 4, "channels-first", CHANNELS_FIRST),
        (GREY, [None, 1, None, None], None, GREY),
        (GREY, [None, 4, 5, 1], None, GREY),
        (GREY, [None] * 4, "channels-first", GREY),
        (GREY, [None, 20], None, GREY.reshape(2, 20)),
        (GREY, [None, 5, 4], None, GREY.swapaxes(1, 2)),
        (GREY[..., :4], [None, 4, 4], None, GREY[..., :4]),
        (GREY[..., None], [None, 1, 4, 5], None, GREY),
        (GREY.reshape(2, 20), [None, 1, 4, 5], None, GREY),
    ],
)
@pytest.mark.filterwarnings("error")
def test_records_reach_a_model_in_its_layout(save_identity_model, records, shape, layout, expected):
    assert OnnxFile(save_identity_model({"x": shape}), layout=layout)(records) == expected.tolist()


@pytest.mark.parametrize(
    ("records", "shape", "message"),
    [
        (COLOUR, [None] * 4, 'layout="channels-first" or layout="channels-last"'),
        (COLOUR[:, :3, :3], [None, 3, 3, 3], "layout="),
        (GREY, [None] * 4, "layout="),
        (GREY[..., None], [None] * 4, "layout="),
        (COLOUR, [None, 3, 5, 4], "3 × 5 × 4, got 4 × 5 × 3"),
        (GREY, [None, 3, 4, 5], "3 × 4 × 5, got 4 × 5"),
        (GREY[:, 0], [None, 4], "`inputs`"),
    ],
)
def test_an_ambiguous_or_incompatible_shape_is_refused(
    save_identity_model, records, shape, message
):
    with pytest.raises(mefa.InvalidInputError, match=message):
        OnnxFile(save_identity_model({"x": shape}))(records)


def test_colour_images_are_flattened_in_their_own_order_with_a_warning(save_identity_model):
    with pytest.warns(UserWarning, match="assumed to be channels-last.*layout="):
        assert (
            OnnxFile(save_identity_model({"x": [None, 60]}))(COLOUR)
            == COLOUR.reshape(2, 60).tolist()
        )


def test_inputs_that_a_converter_renamed_get_their_columns(save_model):
    names = {"a": "hours-worked", "b": "pulse rate", "c": "2nd.try", "region": "home/region"}
    frame = make_customers(300, 3)
    x = frame[list(names)].astype(dict.fromkeys("abc", "float32")).rename(columns=names)
    x.loc[5:50, "home/region"] = np.nan
    columns = make_column_transformer((OneHotEncoder(), ["home/region"]), remainder="passthrough")
    model = make_pipeline(columns, LogisticRegression()).fit(x, frame["plan"])
    answers = OnnxFile(save_model(to_onnx(model, x[:1])))(x.iloc[:, ::-1].assign(unused=1))
    assert pd.DataFrame(answers)[CLASSES].to_numpy() == pytest.approx(
        model.predict_proba(x), abs=1e-4
    )


def test_an_input_that_no_one_column_matches_must_be_given_its_columns(save_identity_model):
    path = save_identity_model({"a_b": [None], "rest": [None, 2]})
    rows = pd.DataFrame({"a-b": [1], "a.b": [2], "c": [Decimal("3.5")]})
    with pytest.raises(mefa.InvalidInputError, match=r"'a_b' could be any of .*inputs="):
        OnnxFile(path)(rows)
    with pytest.raises(mefa.InvalidInputError, match="'rest' matches no column"):
        OnnxFile(path, inputs={"a_b": "a.b"})(rows)
    for invalid_inputs, message in (
        ({"x": "c"}, "the model's inputs are"),
        ({"rest": "d"}, "but the available columns are"),
    ):
        with pytest.raises(mefa.InvalidInputError, match=message):
            OnnxFile(path, inputs=invalid_inputs)(rows)
    inputs = {"a_b": "a.b", "rest": ["c", "a-b"]}
    assert OnnxFile(path, inputs=inputs, output="out_rest")(rows) == [[3.5, 1]]


@pytest.mark.parametrize(
    ("value", "element", "message"),
    [
        (0.5, TensorProto.INT64, "column 'a' .it would change 0.5"),
        (300, TensorProto.UINT8, "takes uint8, which cannot hold the column 'a'"),
        (None, TensorProto.INT64, "a missing value of the column 'a'"),
        ("north", TensorProto.FLOAT, "takes float32, which cannot hold the column 'a'"),
    ],
)
def test_a_value_is_never_changed_to_fit_an_input(save_identity_model, value, element, message):
    with pytest.raises(mefa.MefaError, match=message):
        OnnxFile(save_identity_model({"x": [None, 1]}, element))(pd.DataFrame({"a": [value]}))


def test_a_number_is_a_regressors_output_and_never_a_classifiers_label(save_model):
    x, y = make_arrays(100, 4)
    example = x[:1].astype("float32")
    regressor = OnnxFile(save_model(to_onnx(LinearRegression().fit(x, 3 * x[:, 0]), example)))
    assert regressor.create_task_predictor("number", [])(x) == pytest.approx(3 * x[:, 0], abs=1e-4)
    classifier = OnnxFile(
        save_model(to_onnx(LogisticRegression().fit(x, 1 * (y == "gold")), example))
    )
    with pytest.raises(mefa.InvalidInputError, match=r"holds the number.*'output_label'"):
        classifier.create_task_predictor("number", [])(x)
    assert set(classifier(x)[0]) == {0, 1}


def test_a_files_options_are_part_of_its_key_and_have_flags(save_identity_model):
    path = save_identity_model({"a": [None], "b": [None]})
    options = [{}, {"output": "out_a"}, {"layout": "channels-first"}, {"inputs": {"a": ["b"]}}]
    keys = [build_suspect(OnnxFile(path, **each), CLASSES).compute_key("f") for each in options]
    assert len(set(keys)) == len(keys)
    assert [
        build_suspect(load_suspect(str(path), each), CLASSES).compute_key("f") for each in options
    ] == keys
