"""Tensors in awkward layouts, surrounded by memory that must not change."""

import torch

from tests.reference import assert_same

LAYOUTS = ("contiguous", "strided", "permuted", "channels_last", "padded_rows")
_MARGIN = 3  # Elements. It is odd, so the data is not aligned either.


def _strides(shape, layout):
    order = list(range(len(shape)))  # Outermost first.
    if layout == "permuted":
        order.reverse()
    elif layout == "channels_last":
        order = order[:1] + order[2:] + order[1:2]
    strides, step = [0] * len(shape), 2 if layout.startswith("strided") else 1
    for dim in reversed(order):
        if layout == "expanded" and dim == len(shape) - 1:
            continue
        strides[dim] = step
        step = step * max(shape[dim], 1) + (layout == "padded_rows")
    return strides, step


class Guarded:
    """`tensor` holds `values` now. With the layout "expanded" they must not vary along the last dimension."""

    def __init__(self, values, layout, device):
        self._values, self._layout = values, layout
        self._strides, span = _strides(values.shape, layout)
        self._before = torch.full(((span + 2 * _MARGIN) * values.itemsize,), 0xA5, dtype=torch.uint8)
        self._fill(self._before)
        self._memory = self._before.to(device, copy=True)
        self.tensor = self._view(self._memory)

    def check(self, expected, roundings=0):
        after = self._memory.to("cpu", copy=True)
        assert_same(self._view(after).resolve_conj().resolve_neg(), expected, roundings)
        self._fill(after)
        # numpy compares bytes many times as fast as torch.
        assert (after.numpy() == self._before.numpy()).all(), "memory outside the tensor was written"

    def _view(self, memory):
        view = memory.view(self._values.dtype).as_strided(self._values.shape, self._strides, _MARGIN)
        lazily = {"neg": torch._neg_view, "conj": torch.conj}.get(self._layout.removeprefix("strided_"))
        return lazily(view) if lazily else view

    def _fill(self, memory):
        part = (..., slice(1)) if self._layout == "expanded" else ...
        self._view(memory)[part].copy_(self._values[part])
