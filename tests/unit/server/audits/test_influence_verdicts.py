"""The influence test replaces the reversed-residual test, so that they share one part of alpha."""

import numpy as np
import pytest

from mefa.v1.authentication_pb2 import Audit
from mefa.v1.datasets_pb2 import BASIS_SEALED
from mefa.v1.fingerprints_pb2 import METHOD_CALIBRATED, Fingerprint
from mefa_server.audits import verdicts
from mefa_server.legacy.audits import CURRENT_RULES
from mefa_server.stats import looks


@pytest.mark.parametrize(
    ("influence", "expected"),
    [(None, (0.1, 1e-6)), (looks.InfluenceResult("linear regression", 0.01), (0.01, 0.5))],
)
def test_the_reversed_residual_counts_only_until_the_influence_test_has_run(influence, expected):
    fingerprint = Fingerprint(method=METHOD_CALIBRATED, basis=BASIS_SEALED)
    audit = Audit(alpha=0.001, rules=CURRENT_RULES)
    verdicts.initialize_result(audit, fingerprint)
    for size, influence_result in ((200, influence), (250, None)):
        result = looks.TestResult(
            scores=np.zeros(2),
            is_withheld=np.array([False, True]),
            p_value=0.1,
            difference_p_value=1e-6,
            difference_p_value_after_influence=0.5,
            influence=influence_result,
        )
        scored = looks.ScoredAnswers(size, np.arange(2), None, False)
        verdicts.record_look(audit, fingerprint, looks.Look(size, scored, "", result))
    assert (audit.result.p_value, audit.result.difference_p_value) == expected
