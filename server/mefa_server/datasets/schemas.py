"""This module derives a schema: a dataset's columns under a choice of label and task."""

from collections.abc import Sequence

import pyarrow as pa

from mefa.v1 import datasets_pb2 as pb
from mefa_server.data.encoding import is_prose
from mefa_server.data.record_kinds import DOCUMENT_TEXT_COLUMN, get_record_shape, is_photo
from mefa_server.data.table import (
    Table,
    decode_dictionary,
    find_column,
    format_values,
    get_index_columns,
    get_value_type,
    read_label,
)
from mefa_server.datasets.files import DatasetFiles
from mefa_server.errors import InvalidInputError, require_valid_input
from mefa_server.limits import validate_name
from mefa_server.storage.files import FileStore

_CONVENTIONAL_COLUMNS = (
    *(["messages"], ["conversations"]),
    *(["prompt", "response"], ["prompt", "completion"], ["question", "answer"]),
)

_MAX_CHANNELS = 4  # RGBA
_MIN_IMAGE_SIDE = 8  # Two pooling layers must leave a non-empty output.

_PROSE_SAMPLE_ROWS = 1_000  # This many rows decide whether a column is prose.


def choose_corpus_schema(
    files: FileStore, dataset: pb.Dataset, columns: Sequence[str]
) -> pb.Schema:
    """Return the language-task schema for `columns`, which are inferred if none are given."""
    columns_by_name = {column.name: column for column in dataset.columns}
    names = [find_column(list(columns_by_name), name, "column") for name in columns]
    names = names or _infer_text_columns(files, dataset)
    require_valid_input(
        len(set(names)) == len(names),
        f"`columns` must not contain a column twice, got {format_values(names)}.",
    )
    for name in names:
        require_valid_input(
            columns_by_name[name].type == pb.VALUE_TYPE_TEXT, f"Column {name!r} does not hold text."
        )
    return pb.Schema(
        features=[columns_by_name[name] for name in names],
        excluded=[name for name in columns_by_name if name not in names],
        task=pb.TASK_LANGUAGE,
    )


def _infer_text_columns(files: FileStore, dataset: pb.Dataset) -> list[str]:
    """Return the text columns if the choice is unambiguous, or raise InvalidInputError."""
    if dataset.has_documents:
        return [DOCUMENT_TEXT_COLUMN]
    first_batch = next(DatasetFiles(files, dataset.id).iter_batches())
    text_names = [each.name for each in dataset.schema.features if each.type == pb.VALUE_TYPE_TEXT]
    names = [
        n
        for n in text_names
        if first_batch[n].null_count < len(first_batch)
        and is_prose(decode_dictionary(first_batch[n]))
    ]
    conventional = [each for each in _CONVENTIONAL_COLUMNS if set(each) == set(names) - {"tools"}]
    require_valid_input(
        conventional or len(names) == 1,
        "Say which `columns` hold the text: one, or those of the prompt and then that of the "
        f"response. The data has {format_values([each.name for each in dataset.columns])}.",
    )
    return conventional[0] if conventional else names


def describe_column(field: pa.Field) -> pb.Column:
    """Return the name, value type and shape of `field`."""
    name = "PHOTO" if is_photo(field) else get_value_type(field.type) or "UNSPECIFIED"
    value_type = pb.ValueType.Value(f"VALUE_TYPE_{name}")
    return pb.Column(name=validate_name(field.name), type=value_type, shape=get_record_shape(field))


def build_schema(table: Table) -> pb.Schema:
    """Return the default schema of `table`."""
    return pb.Schema(
        features=[describe_column(table.arrow.field(name)) for name in table.features],
        label=describe_column(table.arrow.field(table.label)) if table.label else None,
        classes=table.classes,
        excluded=table.excluded,
        task=_infer_task(table.classes) if table.label else pb.TASK_UNSPECIFIED,
    )


def choose_schema(
    files: FileStore,
    dataset: pb.Dataset,
    label: str = "",
    columns: Sequence[str] = (),
    task: pb.Task.ValueType = pb.TASK_UNSPECIFIED,
) -> pb.Schema:
    """Return the dataset's default schema, overridden by any of `label`, `columns` and `task`.

    Raises:
        InvalidInputError: If there is no label, or the choice cannot be modelled.
    """
    by_name, default = {column.name: column for column in dataset.columns}, dataset.schema
    if task == pb.TASK_LANGUAGE:
        require_valid_input(
            not label, "A language model predicts no label. Name its texts with `columns`."
        )
        return choose_corpus_schema(files, dataset, columns)
    if not (label or default.label.name):
        raise InvalidInputError(
            f"Say which column is the label: one of {format_values(list(by_name))}. For a language "
            "model, give task='language'."
        )
    label = find_column(list(by_name), label or default.label.name, "label column")
    names = [find_column(list(by_name), name, "column") for name in columns] or [
        name for name in by_name if name != label and name not in default.excluded
    ]
    require_valid_input(not by_name[label].shape, f"The label of arrays is {default.label.name!r}.")
    require_valid_input(
        by_name[label].type != pb.VALUE_TYPE_PHOTO,
        f"`label` must not be the photo column, got {label!r}.",
    )
    require_valid_input(label not in names, f"The label, {label!r}, cannot be among the columns.")
    require_valid_input(
        names,
        "There is no column to predict from, other than the label and the excluded columns. Name "
        "the features with `columns`.",
    )
    require_valid_input(
        len(set(names)) == len(names),
        f"`columns` must not contain a column twice, got {format_values(names)}.",
    )
    for name in names:
        require_valid_input(
            by_name[name].type, f"Column {name!r} is of a type that cannot be modelled."
        )
    classes: Sequence[str] = default.classes
    require_valid_input(
        task in pb.Task.values(), f"`task` must be a value of the enum Task, got {task}."
    )
    if label != default.label.name or task not in (pb.TASK_UNSPECIFIED, _infer_task(classes)):
        values = DatasetFiles(files, dataset.id).read_columns([label])[0]
        classes, _ = read_label(label, values, task == pb.TASK_REGRESSION if task else None)
    return pb.Schema(
        features=[by_name[name] for name in names],
        label=by_name[label],
        classes=classes,
        excluded=[name for name in by_name if name != label and name not in names],
        task=_infer_task(classes),
    )


def _infer_task(classes: Sequence[str]) -> pb.Task.ValueType:
    return pb.TASK_CLASSIFICATION if classes else pb.TASK_REGRESSION


def require_classification(schema: pb.Schema, purpose: str) -> None:
    """Raise InvalidInputError, naming `purpose`, for a regression or language schema."""
    require_valid_input(
        schema.task != pb.TASK_LANGUAGE, f"{purpose} is for classifiers, not language models."
    )
    require_valid_input(
        schema.task != pb.TASK_REGRESSION,
        f"{purpose} is for classifiers, and the label {schema.label.name!r} is read as a quantity. "
        "If its values are classes, store them as text.",
    )


def matches_format_2_commitment(dataset: pb.Dataset, schema: pb.Schema) -> bool:
    """Return whether `schema` has exactly the columns that a format-2 dataset committed to."""
    requested, committed = (
        (each.label, each.classes, get_feature_names(each)) for each in (schema, dataset.schema)
    )
    return bool(dataset.commitment_to_all_columns) and requested == committed


def get_schema_commitment(dataset: pb.Dataset, schema: pb.Schema) -> str:
    """Return the commitment of `dataset` that covers the columns of `schema`."""
    is_published = (
        matches_format_2_commitment(dataset, schema) or not dataset.commitment_to_all_columns
    )
    return dataset.commitment if is_published else dataset.commitment_to_all_columns


def get_feature_names(schema: pb.Schema) -> list[str]:
    """Return the names of the features, in order."""
    return [column.name for column in schema.features]


def get_used_column_names(schema: pb.Schema) -> list[str]:
    """Return the names of the features, followed by that of the label if there is one."""
    return [*get_feature_names(schema), *filter(None, [schema.label.name])]


def get_image_shape(schema: pb.Schema) -> tuple[int, ...]:
    """Return (height, width, channels), or an empty tuple if the records are not images."""
    match list(schema.features[0].shape):
        case [height, width] | [1, height, width]:
            channels = 1
        case [height, width, channels] if channels <= _MAX_CHANNELS:
            pass
        case [planes, height, width] if planes <= _MAX_CHANNELS:
            # The colour planes are stacked vertically.
            height, channels = planes * height, 1
        case _:
            return ()
    return (height, width, channels) if min(height, width) >= _MIN_IMAGE_SIDE else ()


def get_photo_column_names(schema: pb.Schema) -> list[str]:
    """Return the names of the features that hold photos."""
    return [column.name for column in schema.features if column.type == pb.VALUE_TYPE_PHOTO]


def describe_columns(arrow: pa.Table) -> list[pb.Column]:
    """Return a description of each column of `arrow` that is not a pandas index."""
    index = get_index_columns(arrow)
    return [describe_column(field) for field in arrow.schema if field.name not in index]


def find_prose_columns(table: pa.Table) -> list[str]:
    """Return the names of the text columns whose first rows are clearly prose."""
    return [
        name
        for name, column in zip(table.column_names, table.columns, strict=True)
        if get_value_type(column.type) == "TEXT"
        and column.null_count < len(column)
        and is_prose(decode_dictionary(column.slice(0, _PROSE_SAMPLE_ROWS)), strict=True)
    ]
