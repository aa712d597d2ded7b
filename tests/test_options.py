import json
import re

import pytest
import torch

from qcompile.ir import Site
from qcompile.options import parse
from qcompile.plan import Paths, decide
from qcompile.recipes import resolve

CPU, AMPERE, HOPPER = (
    {"is_gpu": gpu, "has_fp8": fp8} for gpu, fp8 in ((False, True), (True, False), (True, True))
)


@pytest.mark.parametrize(
    ("options", "device", "scheme"),
    [
        ({}, CPU, "int8 x int8/g128"),
        ({}, HOPPER, "int8 x int8/g128"),
        ({"weights": "int4"}, CPU, "int4/g32 x int8/g128"),
        ({"weights": "int4", "algorithm": "hqq"}, CPU, "int4/g64 x int8/g128"),
        ({"weights": "int4", "algorithm": "smoothquant"}, HOPPER, "int4/g64 x fp8"),
        ({"weights": "fp8", "mode": "static", "group_size": "tensor"}, CPU, "fp8/tensor x fp8/tensor"),
        ({"mode": "static"}, AMPERE, "int8 x int8/tensor"),
        ({"weights": "int4"}, HOPPER, "int4/g64"),
        ({"weights": "int4", "mode": "dynamic"}, HOPPER, "int4/g64 x fp8"),
        ({"weights": "int4", "mode": "dynamic"}, AMPERE, "int4/g64 x int8/g128"),
        ({"weights": "int4", "activations": "int8"}, HOPPER, "int4/g64 x int8/g128"),
        ({"weights": "fp8"}, CPU, "fp8"),
        ({"weights": "fp8"}, HOPPER, "fp8 x fp8"),
        ({"weights": "fp8", "group_size": "tensor", "mode": "dynamic"}, CPU, "fp8/tensor x fp8"),
        ({"symmetric": False, "activation_group_size": 32}, CPU, "int8/asym x int8/g32"),
        ({"weights": "int4", "symmetric": True, "group_size": None, "mode": "weight_only"}, CPU, "int4/sym"),
        ({"activation_group_size": None, "algorithm": "rtn"}, CPU, "int8 x int8"),
    ],
)
def test_defaults(options, device, scheme):
    assert str(resolve(parse(options).choices, **device).scheme) == scheme


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight": "int4"}, "Unknown option 'weight'; use 'weights'."),
        ({"bits": 4}, "the options are weights, mode,"),
        ({"max_autotune": True}, "{'inductor': {'max_autotune': ...}}"),
        ({"weights": "int3"}, "weights='int3' is not valid; use one of 'int8', 'int4', 'fp8'."),
        ({"group_size": 32.0}, "group_size=32.0 is not valid"),
        ({"group_size": [32]}, "group_size=[32] is not valid"),
        ({"symmetric": 1}, "symmetric=1 is not valid"),
        (
            {"mode": "static", "activation_group_size": 32},
            "drop activation_group_size or use mode='dynamic'.",
        ),
        ({"algorithm": "hqq"}, "use weights='int4' with symmetric=False"),
        (
            {"algorithm": "hqq", "weights": "int4", "symmetric": True},
            "use weights='int4' with symmetric=False",
        ),
        ({"algorithm": "smoothquant", "mode": "weight_only"}, "use algorithm='awq' or mode='dynamic'."),
        ({"mode": "weight_only", "activations": "int8"}, "drop activations or use mode='dynamic'."),
        ({"activations": "fp8"}, "use activations='int8' or weights='fp8'."),
        ({"weights": "fp8", "symmetric": False}, "use symmetric=True"),
        ({"exclude": [3]}, "exclude must be a list of globs"),
        ({"rules": [("a", {})]}, "rules must be a dict"),
        ({"rules": {"a": "int4"}}, "The rule for 'a' must be a dict"),
        ({"rules": {"a": {"emulate": "sm_90"}}}, "in the rule for 'a'; give it at the top level."),
        ({"symmetric": False, "rules": {"a": {"weights": "fp8"}}}, "fp8 weights in the rule for 'a'"),
        ({"inductor": {"max_autotun": True}}, "use 'max_autotune'."),
        ({"dump": 3}, "dump must be the path of a directory"),
        ({"emulate": "sm_70"}, "use one of 'sm_80'"),
    ],
)
def test_refusals_name_the_remedy(options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        parse(options)


def test_fp8_without_fp8_units_names_the_alternative():
    with pytest.raises(ValueError, match="use weights='int8' instead"):
        site = Site(0, "weight", 256, 256, False, False, False, None)
        decide(site, torch.empty(256, 256), Paths(None), parse({"weights": "fp8", "emulate": "sm_80"}))


def test_rules_inherit_explicit_keys_and_then_take_their_own_defaults():
    rules = {"a": {"weights": "int4"}, "b": {"mode": "weight_only"}}
    options = parse({"activation_group_size": 32, "rules": rules})
    assert [str(resolve(rule.choices, **CPU).scheme) for rule in options.rules] == [
        "int4/g32 x int8/g32",
        "int8",
    ]


def test_torch_modes():
    assert parse(None, "reduce-overhead").cuda_graphs
    tuned = parse(None, "max-autotune")
    assert tuned.cuda_graphs and tuned.inductor["max_autotune"] and "triton.cudagraphs" not in tuned.inductor
    assert not parse(None, "max-autotune-no-cudagraphs").cuda_graphs
    with pytest.raises(ValueError, match=re.escape("pass options={'mode': 'dynamic'}")):
        parse(None, "dynamic")


def test_options_survive_json_and_do_not_follow_the_dict():
    given = {"weights": "int4", "exclude": ["a"], "rules": {"b": {"group_size": None}}, "dump": "out"}
    options = parse(given)
    given["exclude"].append("c")
    given["rules"]["b"]["group_size"] = 32
    assert parse(json.loads(json.dumps(options.to_dict()))) == options != parse(given)
