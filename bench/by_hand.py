"""Ridge regression on sigmoid features, as one would write it for a GPU without gpuelm.

H is taken as ``tanh(z / 2) = 2 sigmoid(z) - 1``, so the ridge is four times as large. It is made in
blocks of a tenth of the card's memory, which are large enough to run at full speed.
"""

from contextlib import contextmanager

from bench.fixed import ALPHA
from bench.peers import require, require_memory


class InCupy:
    """In float32. Subclasses supply another library's arrays, products and solve."""

    def __init__(self, cupy, nodes, memory):
        self.xp = self.cupy = cupy
        self.memory, self.step = memory, max(1, memory // (40 * len(nodes["bias"])))
        self.weights, self.bias = (
            self.take(nodes[name].astype("float32") / 2) for name in ("weights", "bias")
        )

    def take(self, array):
        return self.cupy.asarray(array)

    def features(self, X):
        H = X @ self.weights
        H += self.bias
        return self.xp.tanh(H, out=H)

    def products(self, H, Y):
        return H.T @ H, H.T @ Y

    def solve(self, gram, moments):
        gram.reshape(-1)[:: len(gram) + 1] += 4 * ALPHA
        return self.xp.linalg.solve(gram, moments)

    def fit(self, X, y):
        X, Y = self.take(X), self.take(y).reshape(len(y), -1)
        shift, mean = self.features(X[:1000]).mean(0), Y.mean(0)
        gram = moments = sums = 0
        for start in range(0, len(X), self.step):
            H = self.features(X[start : start + self.step])
            H -= shift
            square, cross = self.products(H, Y[start : start + self.step] - mean)
            gram += square
            moments, sums = moments + cross, sums + H.sum(0)
        gram -= sums[:, None] * (sums / len(X))
        self.coef = self.solve(gram, moments)
        self.intercept = mean - (shift + sums / len(X)) @ self.coef
        return self

    def predict(self, X):
        X = self.take(X)
        parts = [
            self.features(X[i : i + self.step]) @ self.coef for i in range(0, len(X), self.step)
        ]
        return self.xp.concatenate(parts) + self.intercept


class InTorch(InCupy):
    """`precision` is that of the large products: "float32", "TF32" or "float16"."""

    def __init__(self, precision, cupy, nodes, memory, device="cuda"):
        self.torch, self.precision, self.device = require("torch"), precision, device
        super().__init__(cupy, nodes, memory)
        self.xp = self.torch

    def take(self, array):
        return self.torch.from_dlpack(array).to(self.device)

    @contextmanager
    def _in_precision(self):
        self.torch.set_float32_matmul_precision(
            "highest" if self.precision == "float32" else "high"
        )
        try:
            yield
        finally:
            self.torch.set_float32_matmul_precision("highest")

    def features(self, X):
        with self._in_precision():
            return self.torch.addmm(self.bias, X, self.weights).tanh_()

    def products(self, H, Y):
        if self.precision == "float16":  # a power of two that keeps the result in range
            scale = 2.0 ** -(len(H).bit_length() // 2)
            half = self.torch.mul(H, scale, out=self.torch.empty_like(H, dtype=self.torch.float16))
            return (half.T @ half).float() / scale**2, H.T @ Y
        with self._in_precision():
            return super().products(H, Y)

    def solve(self, gram, moments):
        gram.diagonal().add_(4 * ALPHA)
        factor, failed = self.torch.linalg.cholesky_ex(gram)
        if failed:
            return self.torch.linalg.solve(gram, moments)
        return self.torch.cholesky_solve(moments, factor)


class InCuml(InCupy):
    """cuML's ``Ridge`` on the whole of H."""

    def fit(self, X, y):
        ridge = require("cuml").Ridge(alpha=4 * ALPHA, output_type="cupy")
        require_memory(2 * 4 * len(X) * len(self.bias), self.memory)
        ridge.fit(self.features(self.take(X)), self.take(y))
        self.coef = ridge.coef_.reshape(-1, len(self.bias)).T
        self.intercept = self.take(ridge.intercept_)
        return self


def filters_in_torch(Z, filters, memory):
    """The convolutional nodes of series of one channel and one length, (n, T)."""
    torch = require("torch")
    arrays = filters.taps.transpose(0, 2, 1)[:, :, None], filters.thresholds[..., None]
    taps, thresholds = (torch.tensor(array.copy(), device=Z.device) for array in arrays)

    def bank(signal, number):
        signal = signal.diff() if filters.differences[number] else signal
        dilation = int(filters.dilations[number])
        is_padded = filters.are_padded[number] or signal.shape[2] <= 8 * dilation
        options = {"dilation": dilation, "padding": 4 * dilation * int(is_padded)}
        outputs = torch.nn.functional.conv1d(signal, taps[number], **options)
        is_above, n = outputs[:, None] > thresholds[number], outputs.shape[2]
        clock = torch.arange(1, n + 1, dtype=torch.int16, device=Z.device)
        runs = clock - (clock * ~is_above).cummax(-1).values
        share = is_above.sum(-1) / n
        pooled = (
            share.sqrt() - (1 - share).sqrt(),
            (runs == 1).sum(-1) / n,
            (runs.amax(-1) / n).sqrt(),
        )
        return torch.cat(pooled, dim=1).flatten(1)

    parts = Z[:, None].split(max(1, memory // (5000 * Z.shape[1])))
    H = torch.cat([torch.cat([bank(part, i) for i in range(len(taps))], dim=1) for part in parts])
    return H[:, : filters.size] * torch.tensor(filters.scale, device=Z.device)
