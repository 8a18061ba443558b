"""Coordinates in which a trust region is a ball."""

import numpy as np


def whitened_basis(vectors: np.ndarray, products: np.ndarray, tolerance: float = 1e-6) -> np.ndarray:
    """A basis U of the vectors' span with U F Uᵀ = I, so that a step x = Uᵀy has xᵀF x = |y|².

    :param vectors: (k, n)
    :param products: (k, n), each vector times F
    :param tolerance: directions with less than this share of the curvature are rounding error, and are dropped
    :return: (rank, n)
    """
    gram = vectors @ products.T
    useful = gram.diagonal() > 0
    lengths = np.sqrt(gram.diagonal()[useful])
    cosines = gram[np.ix_(useful, useful)] / np.outer(lengths, lengths)
    curvatures, axes = np.linalg.eigh((cosines + cosines.T) / 2)
    kept = curvatures > tolerance * curvatures.max(initial=0.0)
    return (axes[:, kept] / np.sqrt(curvatures[kept])).T @ (vectors[useful] / lengths[:, None])
