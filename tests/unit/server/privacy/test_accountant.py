"""Privacy accounting, compared with Opacus and with closed forms."""

import pytest
from opacus.accountants import PRVAccountant, RDPAccountant
from scipy.special import expit

from mefa_server.privacy.accounting import Accountant, compute_canary_p_value

SHIFT_AT_8 = 1.666  # of a Gaussian mechanism with ε = 8 at δ = 1e-5


def compute_opacus_epsilon(accountant_class, history, delta=1e-5):
    accountant = accountant_class()
    accountant.history = history
    return accountant.get_epsilon(delta)


@pytest.mark.slow
def test_accounting_is_opacus_prv_with_pca_and_with_parts_clipped_apart():
    history = [(7.0, 1.0, 1), (4.0, 0.03, 500)]
    spent = Accountant(0.03, 1e-5, 7.0).get_epsilon(4.0, 500)
    assert spent == pytest.approx(compute_opacus_epsilon(PRVAccountant, history), rel=0.01)
    assert spent < 0.95 * compute_opacus_epsilon(RDPAccountant, history)
    assert Accountant(0.03, 1e-5, 7.0, clipped_parts=4).get_epsilon(8.0, 500) == spent


@pytest.mark.slow
def test_accounting_never_understates_a_mechanism_whose_epsilon_is_known():
    assert 8 <= Accountant(1.0, 1e-5).get_epsilon(10 / SHIFT_AT_8, 100) < 8.15


@pytest.mark.slow
def test_a_delta_too_small_for_prv_falls_back_to_renyi():
    expected = compute_opacus_epsilon(RDPAccountant, [(2.0, 0.03, 500)], 1e-15)
    assert Accountant(0.03, 1e-15).get_epsilon(2.0, 500) == pytest.approx(expected, rel=0.01)


@pytest.mark.slow
def test_the_canaries_p_value_is_randomised_responses_tail_plus_a_term_for_delta():
    assert compute_canary_p_value(10, 10, 100, 1.0, 0.0) == pytest.approx(expit(1) ** 10)
    assert compute_canary_p_value(1, 1, 100, 0.0, 1e-3) == pytest.approx(0.5 + 2 * 100 * 1e-3 * 0.5)
