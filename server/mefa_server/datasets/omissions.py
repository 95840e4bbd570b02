"""Determines which of a cohort's units each recipient's copy omits."""

from dataclasses import dataclass

import numpy as np

from mefa_server.datasets.files import CohortFiles
from mefa_server.formats.cohorts import LINED_UP, Cohort, Tracing
from mefa_server.stats.arrays import Bools, Floats, Ints
from mefa_server.storage.files import FileStore


@dataclass(frozen=True)
class CohortOmissions:
    """The omissions from one cohort, which are independent between units and between recipients."""

    tracing: Tracing
    lineup_units: Ints

    @classmethod
    def load(cls, files: FileStore, cohort: Cohort) -> CohortOmissions:
        """Read the secret parameters of `cohort`."""
        roles = CohortFiles(files).load_roles(cohort.id)
        lineup_units = roles.pool_units[roles.lineup_status == LINED_UP]
        return cls(roles.get_tracing(cohort.spellings), lineup_units)

    def get_rates(self, units: Ints) -> Floats:
        """Return the probability that a copy omits each of `units`, which may be 0."""
        return self.tracing.get_omission_rates(np.isin(units, self.lineup_units))

    def get_mask(self, recipient: str, units: Ints) -> Bools:
        """Return whether the copy for `recipient` omits each of `units`."""
        return self.tracing.get_omission_mask(recipient, units, self.get_rates(units))
