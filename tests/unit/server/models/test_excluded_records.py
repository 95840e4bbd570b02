"""Records in a pool's `excluded_mask` do not influence the reference models."""

import numpy as np
import pandas as pd

from mefa_server.models.ensembles import train_ensembles
from mefa_server.models.families import FAMILIES
from mefa_server.models.pool import Pool
from mefa_server.tasks.classification.inputs import CORRECT
from tests.support.data import READING_COLUMNS, make_readings
from tests.support.tasks import CLASSIFICATION


def test_excluded_records_do_not_change_the_signals_of_other_records():
    def compute_signals(seed):
        rows = pd.concat([make_readings(200, 0), make_readings(100, seed)])
        x, y = rows[READING_COLUMNS].to_numpy(np.float32), (rows["y"] == "high").to_numpy(int)
        [bank] = train_ensembles(
            Pool(x, y, 2, excluded_mask=np.arange(300) >= 200),
            {"tree": FAMILIES["tree"]},
            CLASSIFICATION.compute_signals,
            2,
            np.random.default_rng(0),
            lambda stage, work, shared, items: [work(shared, each) for each in items],
        ).values()
        assert bank.signals[:, CORRECT, :200][bank.training_mask[:, :200]].all()
        return bank.signals[..., :200]

    assert (compute_signals(1) == compute_signals(2)).all()
