"""Weights over the pairs of a batch's rows, which tell a regularizer's graph how the rows are grouped."""

from collections.abc import Sequence

import numpy as np

from crossckpt.core.tensor import Array


def groups_of(domains: Array) -> list[Array]:
    """The rows of each domain."""
    return [np.flatnonzero(domains == each) for each in np.unique(domains)]


def _differences(rows: int, groups: Sequence[Array], lost_degrees: int) -> Array:
    """The sum over pairs of groups of outer(a - b, a - b), where a is 1 / (size - lost_degrees) on a group's rows."""
    members = np.zeros((len(groups), rows))
    for member, group in zip(members, groups, strict=True):
        member[group] = 1 / (len(group) - lost_degrees)
    weights: Array = members.T @ (len(groups) * np.eye(len(groups)) - 1) @ members
    return weights


def discrepancy(rows: int, groups: Sequence[Array]) -> Array:
    return _differences(rows, groups, 0)


def covariance_distance(rows: int, groups: Sequence[Array]) -> Array:
    """A group of one row has no covariance, and is left out."""
    groups = [group for group in groups if len(group) > 1]
    return _differences(rows, groups, 1) / max(1, len(groups) * (len(groups) - 1) // 2)


def centering(rows: int, groups: Sequence[Array]) -> Array:
    """The matrix that subtracts from each row its group's mean."""
    matrix = np.eye(rows)
    for group in groups:
        matrix[np.ix_(group, group)] -= 1 / len(group)
    return matrix


def even_with_odd(rows: int, groups: Sequence[Array]) -> Array:
    """For each group, its share of the rows * the mean over its even rows * the mean over its odd ones."""
    weights = np.zeros((rows, rows))
    for group in groups:
        even, odd = group[::2], group[1::2]
        if len(odd):
            weights[np.ix_(even, odd)] = len(group) / rows / len(even) / len(odd)
    return weights
