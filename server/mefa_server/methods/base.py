"""The interface that each method implements."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mefa.v1 import fingerprints_pb2 as pb
from mefa.v1.authentication_pb2 import AnswerForm, Audit
from mefa.v1.datasets_pb2 import Basis, Dataset, Schema
from mefa_server.datasets.schemas import get_image_shape, require_classification
from mefa_server.errors import InvalidInputError, PreconditionError
from mefa_server.formats.fingerprints import AUTHENTICATOR_FILES, FingerprintArrays, PoolMetadata
from mefa_server.jobs.execution import JobContext
from mefa_server.models.families import select_families
from mefa_server.models.inference import OnnxModel
from mefa_server.pools.assembly import FingerprintPool
from mefa_server.stats.arrays import Bools, Ints
from mefa_server.stats.looks import SequentialTest
from mefa_server.stats.query_order import QueryOrder, QueryPlan
from mefa_server.storage.store import Store
from mefa_server.tasks import create_task

UNTRACEABLE_MESSAGE = (
    "A trace needs a fingerprint by the default method, and copies that were given out with "
    "release(recipient=...)."
)


@dataclass(frozen=True)
class FingerprintArtifacts:
    """The parts of a fingerprint that a test needs, from either a store or a bundle."""

    fingerprint: pb.Fingerprint
    arrays: FingerprintArrays
    read: Callable[[str], bytes]  # Reads one of the fingerprint's files by name.
    pool_metadata: PoolMetadata

    def create_plan(self, order: QueryOrder) -> QueryPlan:
        """Return a plan for `order`, with the fingerprint's cohorts and missing records."""
        pool_size, arrays = len(self.pool_metadata.labels), self.arrays
        cohorts = np.zeros(pool_size, np.int16) if arrays.cohorts is None else arrays.cohorts
        is_missing = np.zeros(pool_size, bool) if arrays.is_missing is None else arrays.is_missing
        return QueryPlan(
            order, cohorts, is_missing, is_missing, not self.fingerprint.independent_changes
        )

    def load_authenticators(self) -> list[OnnxModel]:
        stored = self.fingerprint.files
        return [OnnxModel(self.read(name)) for name in AUTHENTICATOR_FILES if name in stored]


class Method(ABC):
    """A way to build fingerprints and to test a suspect's answers to them."""

    number: pb.Method.ValueType
    own_options: frozenset[str] = frozenset()  # Request fields that no other method accepts.
    # Whether members are tested against controls. Otherwise the method has no false-positive
    # bound, scores only members, and its result at an early look is not final.
    has_exact_test = True
    alternative_hypothesis = "training on the members"  # What NO_EVIDENCE reports no sign of.

    @property
    def name(self) -> str:
        return pb.Method.Name(self.number).removeprefix("METHOD_").lower()

    @property
    def training_module(self) -> str:
        """The method's `job` module, which loads training libraries."""
        return f"{type(self).__module__}.job"

    def build_fingerprint(
        self, context: JobContext, request: pb.GenerateFingerprintRequest, pool: FingerprintPool
    ) -> pb.Fingerprint:
        """Train on `pool`, and save the files that `create_test` reads.

        Returns:
            A message with only the fields that the method determines.

        Raises:
            PreconditionError: No fingerprint can be built from `pool`.
        """
        module = importlib.import_module(self.training_module)
        fingerprint: pb.Fingerprint = module.build_fingerprint(context, request, pool)
        return fingerprint

    def check_schema(self, schema: Schema) -> None:  # noqa: B027 - a method may support every task
        """Raise InvalidInputError if the method does not support the task of `schema`."""

    def check_answer_form(self, form: AnswerForm) -> None:  # noqa: B027 - or every form
        """Raise InvalidInputError if the method cannot score answers in `form`."""

    def list_families(self, schema: Schema) -> Sequence[str]:
        """Return the reference families that this method can train on records of `schema`."""
        return select_families(create_task(schema).families, (), bool(get_image_shape(schema)))

    def prepare_request(  # noqa: B027 - a method may have no options of its own
        self,
        store: Store,
        tenant: str,
        request: pb.GenerateFingerprintRequest,
        dataset: Dataset,
        schema: Schema,
    ) -> None:
        """Validate the `own_options` in `request`, and fill in their defaults."""

    @abstractmethod
    def get_basis(
        self, dataset_basis: Basis.ValueType, fingerprint: pb.Fingerprint
    ) -> Basis.ValueType:
        """Return the basis of the fingerprint's verdicts, given that of its dataset."""

    @abstractmethod
    def create_test(self, artifacts: FingerprintArtifacts) -> SequentialTest[Any]:
        """Create the test for audits of the fingerprint in `artifacts`."""
        ...

    def create_tracing_test(
        self, test: Any, artifacts: FingerprintArtifacts, omitted: Bools
    ) -> SequentialTest[Any]:
        """Create the test of which recipient's copy was used.

        Args:
            test: The result of `create_test`.
            artifacts: The fingerprint that `test` was created from.
            omitted: The records omitted from each copy, as [recipient, pool record].

        Raises:
            PreconditionError: This method does not support tracing.
        """
        raise PreconditionError(UNTRACEABLE_MESSAGE)

    @abstractmethod
    def explain_result(self, audit: Audit, fingerprint: pb.Fingerprint) -> str:
        """Return an explanation of a SUSPECTED or TRAINED verdict for the user."""


class MemberSubsetMethod(Method):
    """A method that scores a classifier's probabilities for selected members, with no controls."""

    has_exact_test = False

    def check_schema(self, schema: Schema) -> None:
        require_classification(schema, f"Method {self.name!r}")

    def check_answer_form(self, form: AnswerForm) -> None:
        if form.monotone:
            raise InvalidInputError("A monotone score needs a fingerprint by the default method.")


@dataclass(frozen=True, kw_only=True)
class MemberSubsetTest[S: Any](SequentialTest[S]):
    """A test that scores only a subset of the members.

    The whole line-up is still queried, or the queries would reveal which records are members.
    """

    # Indexed by pool record. None for a fingerprint from 0.1.0, which queried no other records.
    is_scored: Bools | None

    def filter_counted_queries(self, queries: Ints) -> Ints:
        if self.is_scored is None:
            return queries
        return queries[self.is_scored[self.order.records[queries]]]
