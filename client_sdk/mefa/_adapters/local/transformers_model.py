"""Load and query a transformers text or image classifier as a suspect."""

import copy
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from mefa._adapters.interface import SuspectSource
from mefa._adapters.local.loading_options import LoadingOptions
from mefa._adapters.options import InputMap, InputOptions, ModelDtype, OutputKind, PredictionSpec
from mefa._adapters.record_formats import extract_image_files, extract_texts_or_pairs, to_records
from mefa._adapters.tensors.model_outputs import convert_label_scores
from mefa._adapters.tensors.preprocessor import (
    LOCAL_LOADING_OPTIONS,
    get_max_token_count,
    hash_files,
    import_optional_module,
    read_json_config,
    require_all_weights,
)
from mefa._common.cancellation import raise_if_cancelled
from mefa._common.photos import decode_rgb_image
from mefa._io.decoding import Records
from mefa.errors import InvalidInputError, MefaError

_MANUAL_LOADING_HINT = "If you trust it, load it yourself and pass the pipeline."

type LabelScores = list[dict[str, Any]]  # This lists one record's labels with their scores.
type InputColumns = Mapping[str, list[str]]

_FORWARD_BATCH_SIZE = 16  # This takes a few hundred megabytes for BERT at its maximum length.


@contextmanager
def use_eval_mode(model: Any) -> Iterator[None]:
    """Put `model` in evaluation mode, and restore each submodule's mode on exit.

    A model that has just been trained is still in training mode, where dropout is active.
    """
    training_modules = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training_modules:
            module.training = True


def load_pipeline(directory: Path, options: LoadingOptions) -> Any:
    """Load a text or image classification pipeline from a `save_pretrained` directory.

    No custom code or pickle runs. transformers substitutes defaults for missing parts, such as a
    head or a vocabulary. A guilty model would then pass, so an incomplete directory is rejected.

    Raises:
        InvalidInputError: `directory` does not hold a complete classifier in safetensors format.
    """
    is_text_model = _check_model_directory(directory)
    import_optional_module("torch", directory)
    transformers = import_optional_module("transformers", directory)
    try:
        if is_text_model:
            model = _load_complete_model(
                transformers.AutoModelForSequenceClassification, directory, options
            )
            tokenizer = _load_complete_tokenizer(transformers.AutoTokenizer, directory)
            return transformers.TextClassificationPipeline(
                model=model, tokenizer=tokenizer, device=options.device
            )
        model = _load_complete_model(
            transformers.AutoModelForImageClassification, directory, options
        )
        processor = transformers.AutoImageProcessor.from_pretrained(
            directory, **LOCAL_LOADING_OPTIONS
        )
        return transformers.ImageClassificationPipeline(
            model=model, image_processor=processor, device=options.device
        )
    except MefaError:
        raise
    except Exception as error:  # transformers' errors share no base class.
        raise InvalidInputError(f"The model in {directory} cannot be loaded: {error}") from error


def _check_model_directory(directory: Path) -> bool:
    """Validate the files in `directory`, and return whether its model classifies text."""
    if (directory / "adapter_config.json").exists():
        raise InvalidInputError(
            f"{directory} holds an adapter. Merge it into its base model and save that, or load "
            "both yourself and pass the pipeline."
        )
    if not (config := read_json_config(directory / "config.json")):
        raise InvalidInputError(
            f"{directory} has no config.json. Pass a directory that transformers' "
            "`save_pretrained` wrote, or the path of an ONNX file."
        )
    if "auto_map" in config:
        raise InvalidInputError(
            f"{directory} has custom code, which is not run. {_MANUAL_LOADING_HINT}"
        )
    if not any(directory.glob("*.safetensors")):
        raise InvalidInputError(
            f"{directory} has no .safetensors weights, and a pickle such as pytorch_model.bin "
            f"can run code. {_MANUAL_LOADING_HINT} For an ONNX model, give the file's path."
        )
    architectures = " or ".join(config.get("architectures") or ["model of no named architecture"])
    if (
        "ForSequenceClassification" not in architectures
        and "ForImageClassification" not in architectures
    ):
        raise InvalidInputError(
            f"{directory} holds a {architectures}, which has no head that classifies text or "
            "images. Pass the fine-tuned model's directory, or a function that runs this model "
            "with its head."
        )
    return "ForSequenceClassification" in architectures


def _load_complete_model(loader: Any, directory: Path, options: LoadingOptions) -> Any:
    model, loading_info = loader.from_pretrained(
        directory,
        use_safetensors=True,
        output_loading_info=True,
        dtype=options.dtype or "auto",
        **LOCAL_LOADING_OPTIONS,
    )
    require_all_weights(directory, loading_info)
    return options.move_model(model)


def _load_complete_tokenizer(loader: Any, directory: Path) -> Any:
    tokenizer = loader.from_pretrained(directory, **LOCAL_LOADING_OPTIONS)
    names = {"tokenizer.json", *tokenizer.vocab_files_names.values()}
    if tokenizer.vocab_files_names and not any((directory / name).exists() for name in names):
        raise InvalidInputError(
            f"{directory} has no tokenizer. Add the model's own with `tokenizer.save_pretrained`."
        )
    return tokenizer


def is_pipeline(value: Any) -> bool:
    """Return whether `value` is a transformers pipeline, without importing transformers."""
    return "Pipeline" in _get_transformers_class_names(value)


def check_pipeline_type(pipeline: Any) -> None:
    """Raise InvalidInputError unless `pipeline` classifies text or images."""
    if not _get_transformers_class_names(pipeline) & _SCORERS_BY_CLASS_NAME.keys():
        raise InvalidInputError(
            'A transformers suspect must be a "text-classification" or "image-classification" '
            f"pipeline, or a directory, got {type(pipeline).__name__}. Wrap any other model in a "
            "function that returns an answer for each record."
        )


def score_records(
    pipeline: Any, records: Records, inputs: InputColumns, output_kind: OutputKind
) -> list[LabelScores]:
    """Return the score of every label for each record. `inputs` may select the columns."""
    [class_name] = _get_transformers_class_names(pipeline) & _SCORERS_BY_CLASS_NAME.keys()
    settings = {"top_k": pipeline.model.config.num_labels}
    # A single-output head would get a sigmoid unless it is marked as regression.
    if output_kind == "number":
        settings["function_to_apply"] = "none"
    with use_eval_mode(pipeline.model):
        # A pipeline counts its calls. Using a copy leaves the caller's object unchanged.
        return _SCORERS_BY_CLASS_NAME[class_name](copy.copy(pipeline), records, inputs, settings)


def is_multi_label(pipeline: Any) -> bool:
    """Return whether `pipeline` applies an independent sigmoid to each of several labels."""
    config = pipeline.model.config
    if activation := pipeline._postprocess_params.get("function_to_apply"):
        return bool(activation.value == "sigmoid" and config.num_labels > 1)
    return bool(config.problem_type == "multi_label_classification" and config.num_labels > 1)


def _get_transformers_class_names(value: Any) -> set[str]:
    """Return the names of the transformers classes that `value` is an instance of.

    Comparing names avoids importing transformers for other kinds of suspect.
    """
    base_classes = type(value).__mro__
    return {cls.__name__ for cls in base_classes if cls.__module__.startswith("transformers.")}


def _score_texts(
    pipeline: Any, records: Records, inputs: InputColumns, settings: dict[str, Any]
) -> list[LabelScores]:
    tokenizer, config = pipeline.tokenizer, pipeline.model.config
    limit = get_max_token_count(
        tokenizer.model_max_length, getattr(config, "max_position_embeddings", None)
    )
    tokenizer_options = {"truncation": True, "max_length": limit, **pipeline._preprocess_params}
    ignores_padding = (
        tokenizer.pad_token_id is not None
        and tokenizer.pad_token_id == getattr(config, "pad_token_id", None)
        and tokenizer.padding_side == "right"
        and "attention_mask" in tokenizer.model_input_names
    )
    queries = extract_texts_or_pairs(records, inputs)
    # Sorting by length minimizes padding.
    order = sorted(range(len(queries)), key=lambda row: sum(map(len, queries[row].values())))
    texts = [queries[row] if len(queries[row]) > 1 else queries[row]["text"] for row in order]
    size = _FORWARD_BATCH_SIZE if ignores_padding else 1
    label_scores = [
        scores
        for batch in _iterate_batches(texts, size)
        for scores in pipeline(batch, batch_size=size, **tokenizer_options, **settings)
    ]
    by_row = dict(zip(order, label_scores, strict=True))
    return [by_row[row] for row in range(len(queries))]


def _score_images(
    pipeline: Any, records: Records, inputs: InputColumns, settings: dict[str, Any]
) -> list[LabelScores]:
    files = extract_image_files(records, inputs)
    size = _FORWARD_BATCH_SIZE if _has_fixed_output_size(pipeline.image_processor) else 1
    return [
        label_scores
        for batch in _iterate_batches(files, size)
        for label_scores in pipeline(
            list(map(decode_rgb_image, batch)), batch_size=size, **settings
        )
    ]


def _iterate_batches[Item](items: Sequence[Item], size: int) -> Iterator[Sequence[Item]]:
    """Yield consecutive batches of `items`, and check for cancellation before each."""
    for start in range(0, len(items), size):
        raise_if_cancelled()
        yield items[start : start + size]


def _has_fixed_output_size(processor: Any) -> bool:
    """Return whether `processor` gives wide and tall images the same shape, as batching needs."""
    wide, tall = (processor(images=Image.new("RGB", size)) for size in ((64, 32), (32, 64)))
    return bool(wide["pixel_values"][0].shape == tall["pixel_values"][0].shape)


_SCORERS_BY_CLASS_NAME: dict[
    str, Callable[[Any, Records, InputColumns, dict[str, Any]], list[LabelScores]]
] = {
    "TextClassificationPipeline": _score_texts,
    "ImageClassificationPipeline": _score_images,
}


class TransformersModel:
    """A classifier of text or images. A pipeline or a directory alone is a suspect too.

    Example:
        client.audit(fingerprint, mefa.TransformersModel("their-model", inputs={"text": "review"}))
    """

    def __init__(
        self,
        model: SuspectSource,
        *,
        output: str = "",
        inputs: InputMap | None = None,
        device: str | None = None,
        dtype: ModelDtype | None = None,
    ) -> None:
        """Wrap a pipeline, or load a directory's safetensors without running its custom code.

        Args:
            model: A "text-classification" or "image-classification" pipeline, or the path of a
                directory that `save_pretrained` wrote.
            output: The one label whose score to read, as of a multi-label head. By default all.
            inputs: The column that is its "text", "text_pair" or "image", where several could be.
            device: The PyTorch device for a directory's model, such as "cpu" or "cuda:1".
            dtype: The precision for a directory's model. By default that of its weights.

        Raises:
            InvalidInputError: `model` is not such a classifier, its directory is incomplete, or
                transformers is not installed.
        """
        self._output, self._inputs = output, InputOptions.from_arguments(None, inputs).columns
        self._identity: str | None = None  # A loaded pipeline has none, as it can be retrained.
        options = LoadingOptions(device=device, dtype=dtype)
        if isinstance(model, str | os.PathLike):
            directory = Path(model).expanduser().absolute()
            self._pipeline, self.suspect_name = load_pipeline(directory, options), directory.name
            self._identity = repr(
                [
                    hash_files(directory.iterdir()),
                    self._output,
                    self._inputs,
                    *options.get_specified().items(),
                ]
            )
        else:
            check_pipeline_type(model)
            options.reject_for_loaded_model()
            self._pipeline = model
            classifier = self._pipeline.model
            self.suspect_name = Path(classifier.name_or_path).name or type(classifier).__name__

    def __repr__(self) -> str:
        return f"TransformersModel({self.suspect_name!r})"

    def __call__(self, records: Records) -> list[Any]:
        """Run the model on a batch of any size.

        Args:
            records: A DataFrame, a list of texts, or images as uint8 arrays or as files' bytes.

        Returns:
            For each record its scores by label, or in a list if the labels are LABEL_0 and so on.

        Raises:
            InvalidInputError: The records have no text or image, or several.
        """
        return self._predict(PredictionSpec(), to_records(records))

    def create_task_predictor(
        self, output_kind: OutputKind, classes: Sequence[str]
    ) -> Callable[[Records], Any]:
        """Return the prediction function for one audit.

        Args:
            output_kind: "probabilities", or "number" for a regressor or one score per record.
            classes: The class names that the audit expects.
        """
        # A subclass overrides `__call__`.
        if type(self).__call__ is not TransformersModel.__call__:
            return self
        return partial(self._predict, PredictionSpec(output_kind, classes))

    def _predict(self, spec: PredictionSpec, records: Records) -> list[Any]:
        rows = score_records(self._pipeline, records, self._inputs, spec.output_kind)
        needs_normalization = spec.output_kind == "probabilities" and not self._output
        if needs_normalization and is_multi_label(self._pipeline):
            rows = list(map(_normalize_scores, rows))
        output = self._output or self._get_single_output_label(spec)
        return [convert_label_scores(row, output, spec) for row in rows]

    def _get_single_output_label(self, spec: PredictionSpec) -> str:
        """Return the label of a single-output head, unless it names a class; otherwise "".

        The score of such a label is read as the probability of the second class.
        """
        label, *others = self._pipeline.model.config.id2label.values()
        is_class = label.casefold() in map(str.casefold, spec.classes)
        return "" if others or is_class else str(label)


def _normalize_scores(label_scores: LabelScores) -> LabelScores:
    """Scale the scores so that they sum to 1."""
    total = sum(entry["score"] for entry in label_scores)
    return [{**entry, "score": entry["score"] / total} for entry in label_scores]
