"""Defines a stored fingerprint and its forecast."""

from dataclasses import dataclass

from mefa._resources.base import SchemaResource, Summary, format_features, get_optional_field
from mefa.v1 import fingerprints_pb2


@dataclass(frozen=True)
class Forecast:
    """The estimated queries to convict a model of one family trained on 80% of the members.

    Attributes:
        queries: The estimate for a model that answers with probabilities or a quantity, at an
            alpha of 0.001. It is None if a conviction is unlikely.
        label_queries: The estimate for a model that answers with labels only. None for regression.
    """

    queries: int | None
    label_queries: int | None


class Fingerprint(SchemaResource[fingerprints_pb2.Fingerprint]):
    """The records with which to query suspects, and the reference models' outputs on them.

    `Client.fingerprint` builds one, which serves any number of audits. `message` has every field.
    """

    _repr_fields = ("id", "dataset_id", "label", "basis", "queries", "notes")

    @property
    def name(self) -> str | None:
        """Its name, if it was given one."""
        return self.message.name or None

    @property
    def dataset_id(self) -> str:
        """The id of the dataset that it fingerprints."""
        return self.message.dataset_id

    @property
    def commitment(self) -> str | None:
        """A hash that fixes its query order, statistics and models. None if made by MeFA 0.1.0."""
        return self.message.commitment or None

    @property
    def queries(self) -> int:
        """The maximum number of queries that one audit can use."""
        return self.message.queries

    @property
    def forecast(self) -> dict[str, Forecast]:
        """The estimated number of queries for a conviction, by model family, such as "forest"."""
        return {
            entry.family: Forecast(
                get_optional_field(entry, "queries"), get_optional_field(entry, "label_queries")
            )
            for entry in self.message.forecast
        }

    @property
    def encoders(self) -> dict[str, str]:
        """The revision of each pretrained model that its references were built on, by name."""
        return {encoder.name: encoder.revision for encoder in self.message.encoders}

    @property
    def base(self) -> str | None:
        """The name of the base model whose answers it holds, if one was given."""
        return self.message.base.name if self.message.HasField("base") else None

    @property
    def files(self) -> list[str]:
        """The names that `download` takes: ONNX models, and a description of their inputs."""
        return list(self.message.files)

    def download(self, file: str) -> bytes:
        """Download a file. Reference models have seen the controls: keep them private.

        Args:
            file: One of `files`.

        Returns:
            Its contents. docs/reference/models.md describes the models' inputs.

        Raises:
            NotFoundError: There is no such file.
        """
        request = fingerprints_pb2.DownloadModelRequest(fingerprint_id=self.id, file=file)
        return self._connection.download(self._connection.fingerprints.DownloadModel, request)

    def _summarize(self) -> Summary:
        return Summary(
            [
                ("name", self.name or "none"),
                ("dataset", self.dataset_id),
                ("label", self.label or "none"),
                ("task", self.task),
                ("basis", self.basis.name),
                ("queries", f"up to {self.queries:,}"),
            ],
            [
                ("features", format_features(self.message.schema)),
                *([("base", self.base)] if self.base else []),
            ],
        )
