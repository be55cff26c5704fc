"""What GPTQ needs to know of a layer's inputs, summed over batches of tokens."""

import torch
from torch import Tensor

# An attention sink's activations can be a thousand times an ordinary token's, and would be all that the
# Hessian sees. So a row counts as if its norm were at most this many times the median.
LARGEST_ROW = 3.0
_PANEL = 1 << 11  # columns of the Hessian in one matmul; only those on or below the diagonal are computed
_CPU_PANEL = 1 << 8


class Moments:
    """Second moments of a weight W's inputs x, and of their drift d: the unquantised model's inputs less x.

    `hessian` is x^T x. `pull` is W d^T x: the direction in which to change W so that its outputs
    come back to what they were.
    """

    def __init__(self, weight: Tensor) -> None:
        (n, k), self.weight = weight.shape, weight
        self._lower = weight.new_zeros(k, k, dtype=torch.float32)
        self._is_narrow = 2 * n < k  # then d W^T is the cheaper product to take first
        self._cross = weight.new_zeros(n if self._is_narrow else k, k, dtype=torch.float32)
        self._sums = weight.new_zeros(2, dtype=torch.float64)  # of the rows' shares, and of their squares
        self._limit: Tensor | None = None

    def add(self, x: Tensor, original: Tensor, emphasis: Tensor | None = None) -> None:
        """Rows of inputs, and the same tokens' without the drift. `emphasis` scales each row."""
        if not len(x):
            return
        norms = _norms(x) if original is x else torch.maximum(_norms(x), _norms(original))
        if self._limit is None:
            self._limit = LARGEST_ROW * norms.where(norms > 0, torch.nan).nanmedian().nan_to_num(torch.inf)
        factors = (self._limit / norms).clamp_(max=1)
        shares = torch.ones_like(factors) if emphasis is None else emphasis.float().square()
        self._sums += torch.stack((shares.sum(), shares.square().sum()))
        factors = (factors * shares.sqrt()).to(x.dtype)[:, None]
        scaled = x * factors
        if original is not x:
            drift = (original - x) @ self.weight.T.to(x.dtype) if self._is_narrow else original - x
            self._cross += _product(drift.mul_(factors), scaled)

        exact, width = (scaled, _PANEL) if x.is_cuda else (scaled.float(), _CPU_PANEL)
        for start in range(0, x.shape[1], width):
            panel = slice(start, start + width)
            self._lower[start:, panel] += _product(exact[:, start:], exact[:, panel])

    @property
    def tokens(self) -> Tensor:
        """The effective sample size, which uneven emphasis lowers."""
        return (self._sums[0].square() / self._sums[1]).nan_to_num(0.0).float()

    def hessian(self) -> Tensor:
        return self._lower.tril().add_(self._lower.tril(-1).T)

    def pull(self) -> Tensor:
        return self._cross.clone() if self._is_narrow else self.weight.float() @ self._cross


def _norms(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1, dtype=torch.float32)


def _product(a: Tensor, b: Tensor) -> Tensor:
    """a^T b. On a GPU, 16-bit inputs go through the tensor cores and are summed in float32."""
    if a.is_cuda and a.dtype != torch.float32:
        return torch.mm(a.T, b, out_dtype=torch.float32)
    return a.T.float() @ b.float() if a.dtype == torch.float16 else a.T @ b
