"""The layout in which a quantised weight is saved. docs/reference/files.md describes it."""

import json
from collections.abc import Mapping

import torch
from torch import Tensor

from ...dispatch.problem.formats import FLOAT_TYPES, dtype_name
from ...dispatch.problem.weights import Scheme
from .packing import Unpacked, join_nibbles, split_nibbles

VERSION = 1
HEADER = "quantization"  # JSON, as uint8
_DTYPES = {dtype_name(dtype): dtype for dtype in FLOAT_TYPES}


def to_tensors(weight: Unpacked, transposed: bool) -> dict[str, Tensor]:
    scheme, dtype, codes, scales, zeros, row_scales = weight
    header = {
        "version": VERSION,
        "format": scheme.word,
        "group_size": scheme.group_size,
        "shape": list(codes.shape),
        "dtype": dtype_name(dtype),
        "transposed": transposed,
    }
    named = {
        HEADER: torch.tensor(list(json.dumps(header).encode()), dtype=torch.uint8, device="cpu"),
        "codes": join_nibbles(codes) if scheme.format.bits == 4 else codes,
        "scales": scales,
        "zeros": zeros,
        "row_scales": row_scales,
    }
    contiguous = torch.contiguous_format
    return {name: x.clone(memory_format=contiguous) for name, x in named.items() if x is not None}


def from_tensors(tensors: Mapping[str, Tensor]) -> tuple[Unpacked, bool]:
    """Also says whether the tensor that was saved is this weight's transpose."""
    scheme, shape, dtype, transposed = _read_header(take(tensors, HEADER, torch.uint8))
    (*rows, k), own = shape, scheme.format
    of_groups = *rows, scheme.groups(k)
    codes = take(tensors, "codes", torch.uint8, (*rows, -(-k * own.bits // 8)))
    scales = take(tensors, "scales", torch.uint8 if own.microscale_dtype else dtype, of_groups)
    zeros = take(tensors, "zeros", torch.uint8, of_groups) if scheme.has_zeros else None
    of_rows = (
        take(tensors, "row_scales", torch.float32, (*rows,)) if scheme.has_row_scales else None
    )
    if not codes.is_meta:
        if zeros is not None and int(zeros.max()) >= 2**own.bits:
            raise ValueError(
                f"zeros must be codes of {own.bits} bits, and one is {int(zeros.max())}"
            )
        if own.mma == "float8_e4m3fn" and ((codes & 0x7F) == 0x7F).any():
            raise ValueError("codes must be finite, and one is e4m3's NaN")
    codes = split_nibbles(codes)[..., :k] if own.bits == 4 else codes
    return Unpacked(scheme, dtype, codes, scales, zeros, of_rows), transposed


def take(
    tensors: Mapping[str, Tensor],
    name: str,
    dtype: torch.dtype | tuple[torch.dtype, ...],
    shape: tuple[int, ...] | None = None,
) -> Tensor:
    """One of a file's tensors, once it is known to be as expected."""
    if not isinstance(found := tensors.get(name), Tensor):
        raise ValueError(
            f"the tensor {name} is missing from {', '.join(tensors) or 'an empty set'}"
        )
    dtypes = dtype if isinstance(dtype, tuple) else (dtype,)
    if found.dtype not in dtypes:
        names = " or ".join(map(dtype_name, dtypes))
        raise ValueError(f"{name} must be {names}, not {dtype_name(found.dtype)}")
    if shape is not None and found.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {tuple(found.shape)}")
    return found.detach()


def _read_header(text: Tensor) -> tuple[Scheme, tuple[int, ...], torch.dtype, bool]:
    try:
        header = json.loads(bytes(text.tolist()))
        if (version := header["version"]) == VERSION:
            shape = tuple(header["shape"])
            if len(shape) not in (2, 3) or not all(isinstance(n, int) and n > 0 for n in shape):
                raise ValueError(f"its shape is {shape}")
            scheme = Scheme.of(header["format"], header["group_size"])
            return scheme, shape, _DTYPES[header["dtype"]], bool(header.get("transposed"))
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{HEADER} is not the header of a quantised weight: {error!r}") from None
    raise ValueError(f"the weight has version {version} of the layout, and this is {VERSION}")
