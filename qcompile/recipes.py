"""From a layer's options to its recipe, with the defaults filled in, and back."""

from typing import Any

from qcompile.algorithms import ALGORITHMS
from qcompile.options import INPUT_OPTIONS, Choices
from qcompile.schemes import NESTED_GROUP, InputFormat, Recipe, Scheme, WeightFormat

_PLAIN_INT4_GROUP = 64
"""The shortest within 4.5 bits a weight where groups are not stored nested: on a GPU, or with offsets."""


def resolve(choices: Choices, *, is_gpu: bool, has_fp8: bool, has_data: bool = False) -> Recipe:
    dtype = choices.get("weights", "int8")
    inputs = _input_format(choices, dtype, is_gpu, has_fp8)
    algorithm = choices.get("algorithm", "auto")
    if algorithm == "auto":
        algorithm = _best_algorithm(dtype, inputs, has_data)

    offsets = algorithm == "hqq"
    for_int4 = _PLAIN_INT4_GROUP if is_gpu or offsets else NESTED_GROUP
    group_size = choices.get("group_size", for_int4 if dtype == "int4" else None)
    weights = WeightFormat(
        dtype,
        group_size,
        choices.get("symmetric", dtype != "int4"),
        column_scaled=ALGORITHMS[algorithm].scale_columns is not None,
        nested=dtype == "int4" and group_size == NESTED_GROUP and not offsets,
        offsets=offsets,
    )
    return Recipe(Scheme(weights, inputs), algorithm)


def choices_of(recipe: Recipe) -> dict[str, Any]:
    """The value of each option that applies to the recipe."""
    weights, inputs = recipe.scheme
    choices = {
        "weights": weights.dtype,
        "group_size": weights.group_size,
        "symmetric": weights.symmetric,
        "algorithm": recipe.algorithm,
    }
    if inputs is None:
        return {**choices, "mode": "weight_only"}
    if inputs.is_static:
        return {**choices, "mode": "static", "activations": inputs.dtype}
    return {
        **choices,
        "mode": "dynamic",
        "activations": inputs.dtype,
        "activation_group_size": inputs.group_size,
    }


def _input_format(choices: Choices, dtype: str, is_gpu: bool, has_fp8: bool) -> InputFormat | None:
    mode = choices.get("mode", "auto")
    wants_inputs = any(key in choices for key in INPUT_OPTIONS) or choices.get("algorithm") == "smoothquant"
    if mode == "weight_only" or (
        mode == "auto" and not wants_inputs and dtype == ("int4" if is_gpu else "fp8")
    ):
        return None
    for_int4 = "fp8" if is_gpu and has_fp8 else "int8"
    inputs = choices.get("activations", for_int4 if dtype == "int4" else dtype)
    if mode == "static":
        return InputFormat(inputs, "tensor")
    return InputFormat(inputs, choices.get("activation_group_size", 128 if inputs == "int8" else None))


def _best_algorithm(dtype: str, inputs: InputFormat | None, has_data: bool) -> str:
    if not has_data:
        return "search" if dtype == "int4" else "rtn"
    if dtype == "int4":
        return "awq+gptq"
    return "smoothquant+gptq" if inputs and inputs.dtype == "int8" else "gptq"
