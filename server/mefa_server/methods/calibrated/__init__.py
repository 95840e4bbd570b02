"""The default method, which hides controls among members and applies an exact test."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mefa.v1 import authentication_pb2, datasets_pb2, fingerprints_pb2
from mefa.v1.authentication_pb2 import Audit
from mefa.v1.datasets_pb2 import (
    BASIS_LATE_COLUMNS,
    BASIS_NO_CONTROLS,
    BASIS_UNMASKED,
    VALUE_TYPE_PHOTO,
    VALUE_TYPE_TEXT,
    Basis,
    Schema,
)
from mefa.v1.fingerprints_pb2 import Fingerprint
from mefa_server.data.table import format_values
from mefa_server.datasets.schemas import get_image_shape
from mefa_server.formats.fingerprints import PoolMetadata
from mefa_server.methods.base import FingerprintArtifacts, Method
from mefa_server.methods.calibrated.sequential import CalibratedTest, TracingTest
from mefa_server.models.families import select_families
from mefa_server.stats.arrays import Bools
from mefa_server.stats.query_order import QueryOrder
from mefa_server.tasks import create_task

_MIN_REPORTED_SHARE = 0.01  # A smaller share would be shown as 0%.
_MEMORISED_EXPLANATION = (
    "The suspect is right on records that models get wrong unless they were trained on them. A "
    "far stronger model could do the same, so the chance of error has no bound."
)
MEMORISED_WITH_CONTROLS = (
    "The suspect is right on records that reference models get wrong, controls as well as members. "
    "It may be a far stronger model, or know how the labels arise, or have been trained on a copy "
    "that held both, such as one that leaked before sealing. The test cannot tell which."
)


def is_influence_significant(audit: authentication_pb2.Audit) -> bool:
    """Return whether the influence test has rejected the null hypothesis in `audit`."""
    return audit.result.HasField("influence") and audit.result.influence.p_value <= audit.alpha


def explain_calibrated_result(audit: authentication_pb2.Audit, fingerprint: Fingerprint) -> str:
    """Return an explanation of the SUSPECTED or TRAINED verdict of `audit`."""
    result = audit.result
    late_cause = (
        f"The columns {format_values(fingerprint.late_columns)} came after the release, and could "
        "be the cause if they depend on which records went out."
    )
    causes_by_basis = {
        datasets_pb2.BASIS_LATE_COLUMNS: late_cause,
        datasets_pb2.BASIS_UNMASKED: (
            f"Queries carried the rare values of {format_values(fingerprint.unmasked_columns)}, so "
            "a mere list of the released values could be the cause."
        ),
    }
    if result.recipients and (cause := causes_by_basis.get(result.basis)):
        names = format_values([each.name for each in result.recipients])
        return f"The suspect knows what was given to {names} better than what was left out. {cause}"
    match result.basis:
        case datasets_pb2.BASIS_RECIPIENTS:
            names = ", ".join(repr(each.name) for each in result.recipients)
            return (
                f"The suspect's answers depend on what was given to {names}: it knows the records "
                "that were left out of such a copy less well than the rest. The chance of naming "
                f"anyone whose copy had no part in it is at most {audit.alpha:g}. This does not "
                f"show who passed a copy on.{_describe_assumptions(audit, fingerprint)}"
            )
        case datasets_pb2.BASIS_NO_CONTROLS:
            return f"{_MEMORISED_EXPLANATION} The dataset has no controls to test it against."
    if result.p_value > audit.alpha and result.HasField("difference_p_value"):
        return (
            "The suspect treats the released records differently from the controls hidden among "
            "them: it knows them worse, refuses them more, or answers them otherwise in a way "
            f"that was not shown to depend on their labels (p = {result.difference_p_value:.1e}). "
            "It may have deleted, declined or blunted them to honour an opt-out, "
            "or be hiding that it was trained on them; the answers do not tell which."
        )
    if result.p_value > audit.alpha:
        return MEMORISED_WITH_CONTROLS
    caveat = {
        datasets_pb2.BASIS_UNDECLARED: (
            "The controls were not declared a random split, so the split could be the cause."
        ),
        **causes_by_basis,
        datasets_pb2.BASIS_SHOWN_MEMBERS: (
            "Earlier audits showed which are members, so remembering queries could be the cause."
        ),
    }.get(result.basis) or (
        "Its answers depend on the released records, by training or by looking them up. A model "
        "that is independent of which records were withheld gets this verdict with "
        f"probability at most {audit.alpha:g}.{_describe_assumptions(audit, fingerprint)} "
        f"{_share(result.share)}"
    )
    if is_influence_significant(audit):
        return (
            f"The suspect's first {result.influence.queries:,} answers follow one formula, like "
            f"that of {result.influence.family}. By the influence test, its coefficients fit the "
            "members better than the controls, counting those that were not queried "
            f"(p = {result.influence.p_value:.1e}). {caveat}"
        ).rstrip()
    return (
        f"Over {result.queries:,} queries the suspect knew the members better than the controls "
        f"hidden among them (p = {result.p_value:.1e}). {caveat}"
    ).rstrip()


def _describe_assumptions(audit: authentication_pb2.Audit, fingerprint: Fingerprint) -> str:
    assumptions = [f"the columns {format_values(fingerprint.independent)}"] * bool(
        fingerprint.independent
    )
    assumptions += [f"the base model {fingerprint.base.name!r}"] * fingerprint.HasField("base")
    assumptions += ["the owner's deletions and corrections"] * audit.independent_changes
    return "".join(
        f" That assumes {each} to be independent of the release." for each in assumptions
    )


def _share(share: authentication_pb2.Share) -> str:
    if share.lower_bound < _MIN_REPORTED_SHARE and not share.HasField("estimate"):
        return ""
    about = f", and about {share.estimate:.0%} of them" if share.HasField("estimate") else ""
    return (
        f"With 95% confidence it trained on at least {int(100 * share.lower_bound)}% of "
        f"the queried members{about}. That extends to the whole dataset only if it took "
        "its records at random."
    )


class CalibratedMethod(Method):
    number = fingerprints_pb2.METHOD_CALIBRATED

    def list_families(self, schema: Schema) -> Sequence[str]:
        """Return every family that might suit `schema`.

        Only the job can tell whether a column is free text, and which encoders load.
        """
        types, known = {column.type for column in schema.features}, create_task(schema).families
        has_photos, views = VALUE_TYPE_PHOTO in types, [trainer.view for trainer in known.values()]
        has_images = has_photos or bool(get_image_shape(schema))
        return select_families(
            known, (), has_images, views if has_photos or VALUE_TYPE_TEXT in types else ()
        )

    def get_basis(
        self, dataset_basis: Basis.ValueType, fingerprint: fingerprints_pb2.Fingerprint
    ) -> Basis.ValueType:
        return (
            dataset_basis
            if dataset_basis == BASIS_NO_CONTROLS
            else cap_basis(dataset_basis, fingerprint)
        )

    def create_test(self, artifacts: FingerprintArtifacts) -> CalibratedTest:
        arrays, metadata = artifacts.arrays, artifacts.pool_metadata
        task = create_task(artifacts.fingerprint.schema)
        return CalibratedTest(
            plan=artifacts.create_plan(arrays.order),
            labels=metadata.labels,
            scorer=task.create_scorer(
                arrays, metadata.labels, artifacts.load_authenticators(), artifacts.read
            ),
            is_control=metadata.is_control,
            contains_near_duplicates=arrays.contains_near_duplicates,
            control_share=compute_control_share(arrays.order, metadata)
            if arrays.control_share is None
            else arrays.control_share,
        )

    def create_tracing_test(
        self, test: CalibratedTest, artifacts: FingerprintArtifacts, omitted: Bools
    ) -> TracingTest:
        assert artifacts.arrays.tracing_order
        fields: dict[str, Any] = vars(test) | {
            "plan": artifacts.create_plan(artifacts.arrays.tracing_order)
        }
        rates = artifacts.pool_metadata.get_omission_rates()
        return TracingTest(omitted=omitted, omission_rates=rates, **fields)

    def explain_result(self, audit: Audit, fingerprint: fingerprints_pb2.Fingerprint) -> str:
        return explain_calibrated_result(audit, fingerprint)


def cap_basis(basis: Basis.ValueType, fingerprint: fingerprints_pb2.Fingerprint) -> Basis.ValueType:
    """Return `basis`, unless the fingerprint's columns could show roles without any training."""
    if fingerprint.late_columns:
        return BASIS_LATE_COLUMNS
    return BASIS_UNMASKED if fingerprint.unmasked_columns else basis


def compute_control_share(order: QueryOrder, metadata: PoolMetadata) -> float:
    """Return the controls' fraction of the line-up, in the cohort where it is lowest.

    Cohorts without controls are ignored. The result is 0 if the line-up has no controls.
    """
    lineup = order.records[~order.is_probe]
    controls = np.bincount(metadata.cohorts[lineup], metadata.is_control[lineup])
    shares = controls[controls > 0] / np.bincount(metadata.cohorts[lineup])[controls > 0]
    return float(shares.min()) if len(shares) else 0.0
