"""Exports and verifies the influence test's part of a bundle.

That test sums over the owner's whole table, which a bundle does not disclose. A verifier repeats
its gate, and computes the p-value from per-record scores that the server has signed.
"""

from mefa_server.audits.session import AuditSession
from mefa_server.errors import PreconditionError
from mefa_server.evidence.bundle import Bundle, verify_condition
from mefa_server.formats import archive
from mefa_server.formats.evidence import INFLUENCE_FILE
from mefa_server.methods.calibrated import is_influence_significant
from mefa_server.methods.calibrated.influence import InfluenceTest
from mefa_server.methods.calibrated.influence.surrogate import Surrogate
from mefa_server.stats.looks import InfluenceResult
from mefa_server.stats.subset_sums import SubsetScores


def collect_influence_files(session: AuditSession) -> dict[str, bytes]:
    """Return the file of the line-up's scores if the influence test convicted, and else no file.

    Raises:
        PreconditionError: The scores cannot be computed again, because a record has been erased.
    """
    audit, buffer = session.audit, session.response_buffer
    if not is_influence_significant(audit):
        return {}
    test, answers = buffer.get_test_and_answers(audit)
    result = test.evaluate_look(answers, audit.result.influence.queries).result
    if not (result and result.influence):
        raise PreconditionError(
            "This verdict rests on the influence test, which reads every record of the dataset, "
            "and some have since been erased, so no bundle can show it. Its result and report "
            "remain."
        )
    return {INFLUENCE_FILE: archive.dump(result.influence.scores)}


def load_influence_test(bundle: Bundle) -> InfluenceTest | None:
    """Return the influence test that repeats the one of `bundle`, or None if that did not run."""
    look_size, recorded = bundle.arrays.influence_look_size, bundle.audit.result.influence
    if not (look_size and bundle.audit.result.HasField("influence")):
        return None

    def test_lineup(surrogate: Surrogate, test_count: float) -> InfluenceResult:
        if not is_influence_significant(bundle.audit):  # It supports no finding.
            return InfluenceResult(recorded.family, recorded.p_value)
        verify_condition(
            bundle.key and INFLUENCE_FILE in bundle.files,
            "it lacks the signed scores of its influence test",
        )
        scores = archive.load(bundle.files[INFLUENCE_FILE], SubsetScores)
        return InfluenceResult(recorded.family, scores.compute_p_value(test_count), scores)

    return InfluenceTest(look_size, bundle.queries.slice(0, look_size), test_lineup)
