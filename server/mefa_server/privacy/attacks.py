"""Implements membership inference attacks. A higher score means a more likely member."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.ndimage import uniform_filter1d
from scipy.stats import t as student

from mefa_server.models.networks import TrainingConfig
from mefa_server.models.pool import Pool
from mefa_server.stats.arrays import Bools, Floats, Ints
from mefa_server.tasks.classification.inputs import Signals, stack_signals

LOG_FLOOR = 1e-30  # This keeps log(0) finite, and still separates the most confident answers.
SHADOW_THRESHOLD = 0.5  # the shadow attack's score between "out" and "in"
_DIVISION_GUARD = 1e-12  # keeps a ratio finite
_PRIOR_MODELS = 6  # the weight of similar records in each record's variance
# Records within a band count as similar. More bands are more local, but noisier.
_DIFFICULTY_BANDS = 40
# This fraction of the mean variance is added, for records on which all models agree.
_MIN_VARIANCE = 1e-3
# The width, batch size and learning rates are those of Rahman et al. (2018), §4.4 and §4.6.
_PUBLISHED_NETWORK = TrainingConfig(
    hidden=(64,),
    epochs=30,
    batch_size=10_000,
    learning_rate=0.01,
    final_rate_ratio=0.1,
    decay_epochs=10,
    min_steps=200,
)
# This configuration is as strong an attack, and trains far faster.
_NETWORK = replace(_PUBLISHED_NETWORK, learning_rate=0.06, min_steps=30)


@dataclass(frozen=True)
class ModelObservations:
    """The predictions and training masks of several models, as arrays of [model, record, ...]."""

    vectors: Floats
    reference_training_mask: Bools


def run_signal_attack(
    name: str, target: Signals, halves: list[Signals], reference_training_mask: Bools
) -> Floats:
    """Return the scores of the attack `name`, which is "loss", "lira" or "rmia".

    Args:
        name: The attack to run.
        target: The target model's signals.
        halves: The signals of the reference models, each trained on half of the records.
        inside: A [model, record] mask of the reference models' training records.
    """
    if name == "loss":
        return run_loss_attack(target)
    stacked = stack_signals(halves)
    return (
        run_rmia_attack(target, stacked)
        if name == "rmia"
        else run_lira_attack(target, stacked, reference_training_mask)
    )


def run_loss_attack(target: Signals) -> Floats:
    """Return the true class's logit, as the score of the loss attack (Yeom et al., 2018).

    The logit ranks records as the loss does, but separates them where probabilities round to 1.
    """
    return _compute_logit(target, LOG_FLOOR)


def run_rmia_attack(target: Signals, halves: Signals) -> Floats:
    """Return the target's probability divided by the reference models' mean probability.

    RMIA (Zarifzadeh, Liu and Shokri, 2024) compares this ratio with those of other records. At
    gamma = 1 that does not change the ranking.
    """
    return np.asarray(
        (target.probability + _DIVISION_GUARD)
        / (halves.probability.mean(0, np.float64) + _DIVISION_GUARD)
    )


def run_lira_attack(target: Signals, halves: Signals, reference_training_mask: Bools) -> Floats:
    """Return the log likelihood ratio of the target's logit, for membership against non-membership.

    This is online LiRA (Carlini et al., 2022), with Student's t in place of its Gaussians.
    """
    masses = np.concatenate([halves.probability, halves.rest]).ravel()
    # The floor is half the smallest positive probability, because a forest's votes are coarse.
    floor = max(float(masses[masses > 0].min(initial=1)) / 2, LOG_FLOOR)
    observed, logits = _compute_logit(target, floor), _compute_logit(halves, floor)
    difficulty = np.argsort(logits.mean(axis=0), kind="stable")
    likelihoods = [
        _compute_log_likelihood(observed, logits, side, difficulty)
        for side in (reference_training_mask, ~reference_training_mask)
    ]
    return np.asarray(likelihoods[0] - likelihoods[1])


def _compute_logit(signals: Signals, floor: float) -> Floats:
    return np.asarray(
        np.log(signals.probability.astype(np.float64) + floor)
        - np.log(signals.rest.astype(np.float64) + floor)
    )


def _compute_log_likelihood(
    observed: Floats, logits: Floats, model_mask: Bools, difficulty: Ints
) -> Floats:
    """Return the log density of `observed` under the predictive t of the models in `model_mask`.

    A few models estimate a record's variance poorly, so it is shrunk towards the variance of
    records of similar difficulty.
    """
    model_count = len(logits) // 2
    mean = (logits * model_mask).sum(axis=0) / model_count
    squares = ((logits - mean) ** 2 * model_mask).sum(axis=0)
    sample_variance = squares / (model_count - 1) if model_count > 1 else logits.var(axis=0)
    prior = np.empty_like(sample_variance)
    prior[difficulty] = uniform_filter1d(
        sample_variance[difficulty], max(len(sample_variance) // _DIFFICULTY_BANDS, 1)
    )
    degrees_of_freedom = model_count - 1 + _PRIOR_MODELS
    variance = (
        (squares + _PRIOR_MODELS * prior) / degrees_of_freedom
        + _MIN_VARIANCE * sample_variance.mean()
        + _DIVISION_GUARD
    )
    return np.asarray(
        student.logpdf(
            observed, degrees_of_freedom, mean, np.sqrt(variance * (1 + 1 / model_count))
        )
    )


def run_shadow_attack(
    target: Floats,
    labels: Ints,
    shadows: ModelObservations,
    shadow_labels: Ints,
    seed: int,
    *,
    as_published: bool,
) -> Floats:
    """Return membership probabilities from one attack network per class.

    This is the shadow-model attack (Shokri et al., 2017), as run by Rahman et al. (2018).

    Args:
        target: The target model's [record, class] probabilities.
        labels: The true classes of those records.
        shadows: The shadow models' predictions, which the attack networks are trained on.
        shadow_labels: The true classes of the shadow models' records.
        seed: The seed of the attack networks.
        as_published: Whether to use the published hyperparameters instead of faster ones.
    """
    scores = np.full(len(labels), SHADOW_THRESHOLD)
    for label in np.intersect1d(labels, shadow_labels):
        columns = shadow_labels == label
        x = shadows.vectors[:, columns].reshape(-1, target.shape[1])
        examples = Pool(x, shadows.reference_training_mask[:, columns].ravel().astype(np.int8), 2)
        network = (_PUBLISHED_NETWORK if as_published else _NETWORK)(examples, seed)
        scores[labels == label] = network.predict(target[labels == label])[:, 1]
    return scores
