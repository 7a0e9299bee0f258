"""Uploads, with chunks small enough that every buffer is reused many times."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gpuelm.backend.cuda import transfer
from gpuelm.backend.cuda.backend import CudaBackend

BASE = np.arange(6000.0).reshape(200, 30)
ARRAYS = {
    "c": BASE,
    "fortran": np.asfortranarray(BASE),
    "strided": BASE[::-2, 1::3],
    "vector": BASE.ravel(),
    "long rows": BASE.reshape(2, 3, 1000),
    "integers": BASE.astype(np.int16),
    "big-endian": BASE.astype(">f8"),
    "broadcast": np.broadcast_to(BASE[0], (100, 30)),
    "small": BASE[:2, :3],
    "empty": BASE[:0],
    "scalar": np.array(3.0),
}


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(transfer, "SMALL_BYTES", 256)
    monkeypatch.setattr(transfer, "CHUNK_BYTES", 1024)


@pytest.mark.parametrize("name", ARRAYS)
@pytest.mark.parametrize("dtype", [None, "float32"])
def test_any_host_array_arrives_c_ordered(cuda, name, dtype):
    gpu, host = CudaBackend(cuda, 0), ARRAYS[name]
    result = gpu.upload(host, dtype)
    assert result.flags.c_contiguous
    assert (result.shape, result.dtype) == (host.shape, np.dtype(dtype or host.dtype.name))
    np.testing.assert_array_equal(gpu.to_host(result), host)


@pytest.mark.parametrize("name", ["c", "small"])
def test_extended_precision_arrives_as_float64(cuda, name):
    gpu = CudaBackend(cuda, 0)
    result = gpu.cast(gpu.upload(ARRAYS[name].astype(np.longdouble)), "float64")
    np.testing.assert_array_equal(gpu.to_host(result + 1), ARRAYS[name] + 1)


@pytest.mark.parametrize("size", [4, 3000])
def test_threads_may_reuse_their_buffers_at_once(cuda, size):
    gpu = CudaBackend(cuda, 0)

    def work(first):
        buffer, results = np.empty(size), []
        for value in range(first, first + 5):
            buffer[:] = value
            results.append(gpu.upload(buffer))
        return [gpu.to_host(result) for result in results]

    with ThreadPoolExecutor(4) as pool:
        results = np.concatenate(list(pool.map(work, range(0, 20, 5))))
    np.testing.assert_array_equal(results, np.repeat(np.arange(20.0)[:, None], size, axis=1))


@pytest.mark.parametrize("index", [0, 1])
def test_an_upload_waits_only_for_its_own_copies(emulated, index):
    result = CudaBackend(emulated.cupy, index).upload(BASE, "float32")
    assert result.device.id == index
    assert emulated.syncs == 0
    assert emulated.copy_waits == len(BASE) // (1024 // 120) - transfer.SLOTS
    assert emulated.bytes_up == BASE.size * 4
