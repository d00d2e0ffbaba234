"""Inputs that any rank can make for any other, and their reductions in plain torch."""

import functools

import torch


def _dtypes(names):
    return tuple(getattr(torch, name) for name in names.split())


FLOAT8 = _dtypes("float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu")
FLOATS = _dtypes("float32 float64 float16 bfloat16") + FLOAT8
COMPLEX = _dtypes("complex64 complex128 complex32")
INTEGERS = _dtypes("int32 int64 int16 int8 uint8 uint16 uint32 uint64 bool")
DTYPES = FLOATS + COMPLEX + INTEGERS
DTYPES_OF = {
    "SUM": DTYPES,
    "AVG": FLOATS + COMPLEX + INTEGERS[:-1],
    "PREMUL_SUM": FLOATS + COMPLEX,
    "PRODUCT": DTYPES,
    "MIN": FLOATS + INTEGERS,
    "MAX": FLOATS + INTEGERS,
    "BAND": INTEGERS,
    "BOR": INTEGERS,
    "BXOR": INTEGERS,
}
_COMBINE = {
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
_KEYS = 1021


def factor_of(rank):
    """For PREMUL_SUM. Powers of two, so that it does not matter where the product is rounded."""
    return 2.0 ** (rank % 3 - 1)


@functools.lru_cache(maxsize=64)
def _noise(dtype, count):
    generator = torch.Generator().manual_seed(0)
    if dtype == torch.bool:
        return torch.rand(count, generator=generator) < 0.5
    if dtype in INTEGERS:
        words = torch.empty(count * dtype.itemsize // 8, dtype=torch.int64)
        return words.random_(-(2**63), None, generator=generator).view(dtype)
    if dtype in COMPLEX:  # Whole parts keep products exact.
        parts = torch.randint(1, 3, (count, 2), generator=generator).float()
        noise = torch.view_as_complex(parts)
    else:
        noise = torch.rand(count, dtype=torch.float64, generator=generator) * 1.5 + 0.5
    # An element has the same sign on all ranks: without cancellation, a relative tolerance suffices.
    if dtype != torch.float8_e8m0fnu:
        noise[1::2] *= -1
    return noise.to(dtype)


def sample(shape, dtype, key):
    """Values that depend on the arguments alone. They are shared, so they must not be written."""
    count = torch.Size(shape).numel()
    noise = _noise(dtype, 2 ** count.bit_length() // 8 * 8 + 8192 + 8)
    return noise[8 * (key % _KEYS) :][:count].view(shape)


def widen(tensor):
    """In the type that the tensor accumulates in."""
    if tensor.dtype in (torch.uint16, torch.uint32):
        return tensor.long()
    if tensor.dtype == torch.uint64:
        return tensor.view(torch.int64)
    if tensor.dtype == torch.complex32:
        return tensor.to(torch.complex64)
    return tensor.float() if tensor.dtype in FLOATS and tensor.itemsize < 4 else tensor


def reduce(op, tensors):
    """Combines the ranks' tensors in rank order, and rounds once."""
    dtype = tensors[0].dtype
    if op == "AVG" and dtype in INTEGERS:  # Python's integers do not overflow.
        sums = map(sum, zip(*(tensor.flatten().tolist() for tensor in tensors), strict=True))
        means = [abs(total) // len(tensors) * (-1 if total < 0 else 1) for total in sums]
        return torch.tensor(means, dtype=dtype).view(tensors[0].shape)
    terms = [widen(tensor) for tensor in tensors]
    if op == "PREMUL_SUM":
        terms = [term * factor_of(rank) for rank, term in enumerate(terms)]
    if dtype == torch.uint64 and op in ("MIN", "MAX"):  # Flipping the top bit gives the signed order.
        top = -(2**63)
        return (reduce(op, [term ^ top for term in terms]) ^ top).view(dtype)
    total = functools.reduce(_COMBINE.get(op, torch.add), terms)
    if op == "AVG" and total.is_complex():
        total = torch.view_as_complex(torch.view_as_real(total) / len(terms))
    elif op == "AVG":
        total = total / len(terms)
    return total.to(dtype)


def _epsilon(dtype):
    return 0.25 if dtype == torch.float8_e5m2fnuz else torch.finfo(dtype).eps  # finfo has half of that.


def assert_same(actual, expected, roundings=0):
    """Equal in dtype, shape and values, but for that many roundings to the dtype."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    inexact = roundings and expected.dtype not in INTEGERS
    tolerance = roundings * _epsilon(expected.dtype) / 2 if inexact else 0
    actual, expected = widen(actual.detach().cpu()), widen(expected.cpu())
    if not torch.equal(actual, expected):
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=0, equal_nan=True)
