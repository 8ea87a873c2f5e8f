"""Calibrating the rollback: scikit-learn fits the classifiers, and their numbers are copied into tensors."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fapr_fast.repair.specialists.rollback import DEPTH, TREES, Rollback

MAX_SHARE = 0.05
LEAST_WEIGHT = 1e-3


class Outcomes(NamedTuple):
    descriptors: Tensor  # (N, 10)
    gain: Tensor  # (N,): the repair's Dice minus the base's


def allowance(cases: int) -> int:
    """How many of these cases may be rolled back."""
    return int(MAX_SHARE * cases)


def choose_rollback(train: Outcomes, val: Outcomes, seed: int) -> Rollback:
    """The family and threshold that regain most Dice on validation. "Never" wins ties."""
    best, most = Rollback(), 0.0
    for _, rollback in fit_families(train, seed):
        scores, order = rollback.score(val.descriptors).sort(descending=True)
        regained = -val.gain[order].cumsum(0)
        for last in range(allowance(len(scores))):
            threshold = (scores[last] + scores[last + 1]) / 2
            if scores[last] > threshold > scores[last + 1] and regained[last] > most:
                best, most = rollback, regained[last].item()
                best.threshold.fill_(threshold)
    return best


def fit_families(train: Outcomes, seed: int) -> Iterator[tuple[Any, Rollback]]:
    """Each fitted classifier with its copy in tensors; none if the repair always or never did harm."""
    from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from sklearn.tree import DecisionTreeClassifier

    descriptors, unique = np.unique(train.descriptors.numpy(), axis=0, return_index=True)
    gain = train.gain.numpy()[unique]
    harmed, weight = gain < 0, np.maximum(np.abs(gain), LEAST_WEIGHT)
    if harmed.all() or not harmed.any():
        return
    weight /= weight.mean()
    seed %= 2**32

    scaler, line = StandardScaler(), LogisticRegression(max_iter=1000)
    logistic = make_pipeline(scaler, line).fit(descriptors, harmed, logisticregression__sample_weight=weight)
    slope = line.coef_[0] / scaler.scale_
    rollback = _of_trees("logistic", [], 0, line.intercept_[0] - slope @ scaler.mean_)
    rollback.weight.copy_(torch.from_numpy(slope))
    yield logistic, rollback

    tree = DecisionTreeClassifier(max_depth=DEPTH, random_state=seed).fit(descriptors, harmed, weight)
    yield tree, _of_trees("tree", [tree], 1)
    forest = RandomForestClassifier(TREES, max_depth=DEPTH, random_state=seed).fit(descriptors, harmed, weight)
    yield forest, _of_trees("forest", forest.estimators_, 1 / TREES)
    boosting = GradientBoostingClassifier(n_estimators=TREES, max_depth=DEPTH - 1, init="zero", random_state=seed)
    boosting.fit(descriptors, harmed, weight)
    yield boosting, _of_trees("boosting", boosting.estimators_[:, 0], boosting.learning_rate)


def _of_trees(family: str, estimators: Any, scale: float, bias: float = 0.0) -> Rollback:
    rollback = Rollback()
    rollback.family = family
    rollback.bias.fill_(bias)
    for row, estimator in enumerate(estimators):
        tree = estimator.tree_
        nodes = [0]  # scikit-learn's number for each node of the complete tree; an early leaf repeats below itself
        for position in range(2**DEPTH - 1):
            node = nodes[position]
            if tree.children_left[node] < 0:
                nodes += [node, node]
                continue
            rollback.feature[row, position] = int(tree.feature[node])
            rollback.split[row, position] = float(tree.threshold[node])
            nodes += [tree.children_left[node], tree.children_right[node]]
        rollback.leaf[row] = torch.from_numpy(scale * tree.value[nodes[-(2**DEPTH) :], 0, -1])
    return rollback
