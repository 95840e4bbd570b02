"""Implement the protocols that send one text or one image per request."""

from functools import partial
from typing import Any

from mefa._adapters.http.protocols.base import (
    HttpProtocol,
    RequestBody,
    RequestEncoder,
    build_response_error,
    encode_json_body,
    extract_rows,
)
from mefa._adapters.record_formats import (
    IMAGE_INPUT,
    detect_media_type,
    extract_image_files,
    extract_texts,
    extract_texts_or_pairs,
    has_images,
)
from mefa._adapters.tensors.model_outputs import convert_label_scores
from mefa._io.decoding import Records

# `top_k` must be a number. Without it, the server returns only the top one or five labels.
_TOP_K_ALL_LABELS = 100_000


class SingleQueryProtocol(HttpProtocol):
    """A protocol whose request holds one text or image, whose column `inputs` may select."""

    is_single_query = True

    @classmethod
    def get_unsupported_options(cls) -> set[str]:
        return super().get_unsupported_options() - {"inputs"} | {"layout"}

    def extract_answers(self, body: Any, query_count: int) -> list[Any]:
        return extract_rows(
            body, self._options.answer_path, self._options.output, is_single_query=True
        )


class RawText(SingleQueryProtocol):
    """Sends a text as the whole request body, as TorchServe accepts it."""

    def encode_request(self, records: Records) -> RequestBody:
        [text] = extract_texts(records, self._options.inputs.columns)
        return RequestBody(text.encode(), {"Content-Type": "text/plain; charset=utf-8"})

    def decode_response(self, content: bytes, query_count: int) -> list[Any]:
        text = content.decode(errors="replace").strip()
        # A label that a handler returns is sent as plain text. A gateway's web page is not a label.
        is_label = text[:1].isalpha() and "\n" not in text and text not in ("null", "NaN")
        return [text] if is_label else super().decode_response(content, query_count)


class RawImage(SingleQueryProtocol):
    """Sends an image file as the whole request body, as Hugging Face and TorchServe accept it."""

    def encode_request(self, records: Records) -> RequestBody:
        [file] = extract_image_files(records, self._options.inputs.columns)
        return RequestBody(file, {"Content-Type": detect_media_type(file)})


class HuggingFace(SingleQueryProtocol):
    """The protocol of Hugging Face's inference servers for text and image classifiers.

    A server that runs a pipeline reads `parameters`. Text Embeddings Inference ignores that, reads
    `truncate` and `raw_scores` instead, and takes a pair of texts as a list.
    """

    def encode_request(self, records: Records) -> RequestBody:
        if self._sends_image(records):
            [file] = extract_image_files(records, self._options.inputs.columns)
            return encode_json_body({"inputs": file, "parameters": self._get_parameters()})
        return self._encode_text(records, is_pair_a_list=False)

    def get_fallback_encoder(self, records: Records) -> RequestEncoder | None:
        if self._sends_image(records) or len(self._extract_query(records)) == 1:
            return None
        return partial(self._encode_text, is_pair_a_list=True)

    def _sends_image(self, records: Records) -> bool:
        columns = self._options.inputs.columns
        return IMAGE_INPUT in columns or (has_images(records) and not columns)

    def _extract_query(self, records: Records) -> dict[str, str]:
        [query] = extract_texts_or_pairs(records, self._options.inputs.columns)
        return query

    def _get_parameters(self) -> dict[str, Any]:
        is_number = self._spec.output_kind == "number"
        return {"top_k": _TOP_K_ALL_LABELS, **({"function_to_apply": "none"} if is_number else {})}

    def _encode_text(self, records: Records, *, is_pair_a_list: bool) -> RequestBody:
        query = self._extract_query(records)
        pair = list(query.values()) if is_pair_a_list else query
        return encode_json_body(
            {
                "inputs": pair if len(query) > 1 else query["text"],
                "parameters": {**self._get_parameters(), "truncation": True},
                "truncate": True,
                "raw_scores": self._spec.output_kind == "number",
            }
        )

    def extract_answers(self, body: Any, query_count: int) -> list[Any]:
        [label_scores] = extract_rows(body, self._options.answer_path, "", is_single_query=True)
        try:
            return [convert_label_scores(label_scores, self._options.output, self._spec)]
        except LookupError, TypeError:
            raise build_response_error(body, "no list of labels with scores") from None
