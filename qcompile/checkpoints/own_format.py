"""qcompile's checkpoints, as docs/checkpoints.md describes them: a manifest, and the logical weights."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qcompile import numerics
from qcompile.algorithms import ALGORITHMS
from qcompile.checkpoints.contents import Contents, Files, Stored, StoredFamily
from qcompile.checkpoints.families import Family, Plan
from qcompile.gemm import FLOAT_DTYPES
from qcompile.numerics import QuantizedWeight
from qcompile.options import from_file
from qcompile.reading import Part, from_argument, is_whole, matrix_shape
from qcompile.schemes import NEST, NESTED_GROUP, InputFormat, Recipe, Scheme, WeightFormat, is_valid
from qcompile.weights import logical, store
from qcompile.weights.records import Record

VERSION = 1
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOAT_DTYPES}
_VECTORS = ("column_scale", "mean", "input_scale", "permutation")
_IN_A_NEST = NEST // NESTED_GROUP


def manifest_of(model: nn.Module, plan: Plan, floats: Mapping[str, list[str]]) -> dict[str, Any]:
    families = []
    for members, ((weights, inputs), algorithm, _) in plan.families:
        described = []
        for names, _, shape, reading, record in members:
            n, k = matrix_shape(shape, reading)
            dtype = str(model.get_parameter(names[0]).dtype).removeprefix("torch.")
            facts = {"n": n, "k": k, "transposed": reading is True, "dtype": dtype}
            facts |= {"shape": shape, "views": reading.views} if isinstance(reading, Part) else {}
            described.append({"names": names, **facts, "reason": record.reason, "error": record.error})
        formats = {"weights": weights._asdict(), "inputs": inputs and inputs._asdict()}
        families.append({**formats, "algorithm": algorithm, "members": described})
    options = next((kin.record.options for family in plan.families for kin in family.members), {})
    tables = {"families": families, "floats": floats, "in_float": plan.in_float}
    return {"format": "qcompile", "version": VERSION, "options": options, **tables}


def logical_weights(model: nn.Module, family: Family) -> list[QuantizedWeight]:
    request = family.request(model)
    with store.lock, torch.no_grad():
        if pack := store.current(request):
            return [pack.unpack(slot) for slot in range(len(family.members))]
        return logical.quantize(request.members, request.recipe)


def tensors_of(model: nn.Module, plan: Plan) -> Iterator[tuple[str, Tensor]]:
    for family in plan.families:
        for kin, weight in zip(family.members, logical_weights(model, family), strict=True):
            for suffix, tensor in _encoded(weight).items():
                yield (
                    kin.names[0] + suffix,
                    tensor.to("cpu", memory_format=torch.contiguous_format, copy=bool(suffix)),
                )


def _encoded(weight: QuantizedWeight) -> dict[str, Tensor]:
    format, scale = weight.format, weight.scale
    codes = numerics.to_nibbles(weight.codes) if format.bits == 4 else weight.codes.view(torch.uint8)
    fields = {name: getattr(weight, name) for name in _VECTORS}
    if weight.multiple is not None:
        scale = (scale / weight.multiple)[:, ::_IN_A_NEST]
        fields["nested"] = weight.multiple - 1 << 4 | weight.zero_point
    elif format.has_zero_points:
        fields["zero_point"] = weight.zero_point
    fields["scale"] = scale.bfloat16() if format.group_length and not format.wide_scales else scale
    fields["offset"] = None if weight.offset is None else weight.offset.bfloat16()
    # In three dimensions, so that no reader without qcompile can take the codes for the weight.
    return {"": codes[:, None], **{f".{name}": field for name, field in fields.items() if field is not None}}


def contents_of(manifest: Mapping[str, Any], open_files: Any) -> Contents:
    """`open_files` is called once the version is known to be ours."""
    version = manifest.get("version")
    if manifest.get("format") != "qcompile" or type(version) is not int or version < 1:
        raise ValueError("The checkpoint's manifest does not give qcompile's format and a version.")
    if version > VERSION:
        raise ValueError(
            f"The checkpoint has format version {version}, and this qcompile reads up to {VERSION}; "
            "upgrade it."
        )
    try:
        files, options = open_files(), from_file(manifest["options"])
        families = [_family(described, files, options) for described in manifest["families"]]
        return Contents(files, families, dict(manifest["floats"]), dict(manifest["in_float"]), options, False)
    except (KeyError, TypeError, IndexError) as error:
        raise ValueError(f"The checkpoint's manifest is damaged ({error!r}).") from error


def _family(described: Mapping[str, Any], files: Files, options: Mapping[str, Any]) -> StoredFamily:
    inputs, members = described["inputs"], described["members"]
    scheme = Scheme(WeightFormat(**described["weights"]), inputs and InputFormat(**inputs))
    stored = list(map(_stored, members))
    name = stored[0].names[0]
    if not is_valid(scheme) or described["algorithm"] not in ALGORITHMS or len({m.k for m in stored}) > 1:
        raise ValueError(f"The checkpoint's manifest gives {name!r} a scheme or siblings that cannot be.")
    recipe = Recipe(scheme, described["algorithm"])
    records = [Record("loaded", recipe, m["reason"], m["error"], None, options) for m in members]
    return StoredFamily(stored, partial(_read, files, stored, records, scheme.weights))


def _stored(member: Mapping[str, Any]) -> Stored:
    names, n, k = list(member["names"]), int(member["n"]), int(member["k"])
    reading, shape = (
        from_argument(member.get("views", bool(member["transposed"]))),
        tuple(member.get("shape", ())),
    )
    if isinstance(reading, Part) and not (
        is_whole(shape, reading) and matrix_shape(shape, reading) == (n, k)
    ):
        raise ValueError(f"The checkpoint's manifest gives {names[0]!r} views that do not fit its shape.")
    return Stored(names, n, k, reading, _DTYPES[member["dtype"]], shape)


def _read(
    files: Files, members: list[Stored], records: list[Record], format: WeightFormat
) -> list[tuple[QuantizedWeight, Record]]:
    return [
        (_decoded(files, member, format), record) for member, record in zip(members, records, strict=True)
    ]


def _decoded(files: Files, member: Stored, format: WeightFormat) -> QuantizedWeight:
    (name, *_), n, k, *_ = member
    codes, row_bytes = files[name], -(-k * format.bits // 8)
    if codes.shape != (n, 1, row_bytes) or codes.dtype != torch.uint8:
        raise ValueError(
            f"its codes are {list(codes.shape)} of {codes.dtype}, where {[n, 1, row_bytes]} bytes belong"
        )
    codes = codes.view(n, row_bytes)
    codes = numerics.from_nibbles(codes)[:, :k] if format.bits == 4 else codes
    scale = files[f"{name}.scale"].float()
    fields: dict[str, Any] = {field: files.get(f"{name}.{field}") for field in _VECTORS}
    fields["offset"] = files[f"{name}.offset"].float() if format.offsets else None
    if format.nested:
        entries = files[f"{name}.nested"]
        zero_point, fields["multiple"] = entries & 15, (entries >> 4) + 1
        scale = scale.repeat_interleave(_IN_A_NEST, 1)[:, : entries.shape[1]] * fields["multiple"]
    elif format.has_zero_points:
        zero_point = files[f"{name}.zero_point"]
    else:
        zero_point = torch.full_like(scale, format.middle_code, dtype=torch.uint8)
    return QuantizedWeight(
        format,
        codes.view(torch.float8_e4m3fn) if format.dtype == "fp8" else codes,
        scale,
        zero_point,
        **fields,
    )
