"""GPTQ (Frantar et al., 2022): each column is rounded so as to make up for the errors of those before it.

Grids are fixed beforehand, so columns can go in any order and no permutation has to be stored.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from qcompile import numerics
from qcompile.algorithms.columns import typical_size
from qcompile.algorithms.statistics import Statistics
from qcompile.numerics import SMALLEST_SCALE, QuantizedWeight

_BLOCK = 128
_DAMPING = 0.02
"""Added to the diagonal of the inputs' correlations. With few rows more is, as those are less certain."""


class Feedback:
    """Writes the inputs' second moments as `U @ diag(importance) @ U.T`, with U unit upper triangular.

    The output error is then a sum over columns of `importance` times the square of the column's own error
    plus its share of the earlier ones. That needs one factorization and no inverse.
    """

    def __init__(self, inputs: Statistics, weights: Sequence[Tensor]) -> None:
        assert inputs.gram is not None
        squares = inputs.gram.diagonal()
        sizes = (squares + squares.median() / 256 + squares.max() * 1e-12 + SMALLEST_SCALE).sqrt()
        # Columns that can do most harm go first, while there are many left to make up for them.
        self._order = (sizes * typical_size(weights)).argsort(descending=True, stable=True)
        backwards = self._order.flip(0)
        sizes = sizes[backwards]
        correlations = inputs.gram[backwards[:, None], backwards].div_(sizes).div_(sizes[:, None])
        correlations.diagonal().fill_(1 + _DAMPING + len(sizes) / inputs.count / 2)
        factor = torch.linalg.cholesky(correlations).mul_(sizes[:, None])
        pivots = factor.diagonal().clone()
        self._shares = factor.div_(pivots).flip(0, 1).T.contiguous()
        """[column, earlier column], both in the order of rounding."""
        self.importance = torch.empty_like(pivots).index_put_((backwards,), pivots.square() / inputs.count)

    def recode(self, siblings: Sequence[Tensor], rounded: Sequence[QuantizedWeight]) -> list[QuantizedWeight]:
        """New codes on the same grids. Siblings go together, as the time is in the number of columns."""
        format, column_scale = rounded[0].format, rounded[0].column_scale
        scales = torch.cat([weight.scale for weight in rounded]).T.contiguous()
        zero_points = torch.cat([weight.zero_point for weight in rounded]).T.float().contiguous()
        # A column holds its weights until it has been rounded, and its errors from then on.
        columns = torch.cat([weight.detach().T[self._order] for weight in siblings], 1).float()
        codes = torch.empty_like(columns, dtype=rounded[0].codes.dtype)
        order, length = self._order.tolist(), format.group_length or len(columns)
        factors = [1.0] * len(order) if column_scale is None else column_scale.tolist()
        for start in range(0, len(order), _BLOCK):
            block = slice(start, start + _BLOCK)
            targets = columns[block].addmm(self._shares[block, :start], columns[:start])
            for turn, k in enumerate(order[block], start):
                target = targets[turn - start].addmv_(columns[start:turn].T, self._shares[turn, start:turn])
                scale, zero_point = scales[k // length] * factors[k], zero_points[k // length]
                codes[k] = nearest = numerics.nearest_codes(target, scale, zero_point, format)
                columns[turn].addcmul_(zero_point - nearest, scale)
        parts = codes.T.split([len(weight) for weight in siblings])
        return [weight._replace(codes=part.contiguous()) for weight, part in zip(rounded, parts, strict=True)]
