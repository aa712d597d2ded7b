import copy
import gc
import io
import weakref

import pytest
import torch

import qcompile
from qcompile.kernels.cpp import CppTarget
from qcompile.kernels.cpp.isa import AVX2, AVX512_VNNI, PORTABLE
from qcompile.kernels.triton import target_for
from qcompile.weights.packing import Pack
from tests.checkpoints.support import INT4, Tiny, assert_same_values, ids, values
from tests.kernels import cases
from tests.support import SwiGLU, assert_close, compiled, graph_count, schemes

WEIGHT_ONLY = {**INT4, "mode": "weight_only"}
TARGETS = [
    *map(CppTarget, (AVX2, AVX512_VNNI, PORTABLE)),
    *(target_for(torch.device("cpu"), sm) for sm in ("sm_89", "sm_90")),
]


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_every_layout_gives_back_what_went_in(target):
    for scheme in cases.COVERING_SCHEMES:
        for k in (37, 300):
            spec = (cases.plain if scheme.weights.centred else cases.everything_fused)(scheme, 70, k)
            _, weights, _ = cases.random_arguments(spec, 1)
            weights = [weight._replace(input_scale=weights[0].input_scale) for weight in weights]
            pack, index = Pack.of(weights, scheme, target), len(weights) - 1
            for rows in (range(70), range(64, 70), torch.tensor([69, 3, 3, 64])):
                found, expected = pack.unpack(index, rows), weights[index].rows(torch.as_tensor(rows))
                torch.testing.assert_close(
                    found[1:], expected[1:], rtol=0, atol=0, msg=lambda text, s=scheme: f"{s}: {text}"
                )


def released(options=WEIGHT_ONLY):
    torch.manual_seed(0)
    model = Tiny()
    qcompile.release(model, options, ids())
    return model


def test_the_floats_are_freed_and_the_codes_are_those_of_the_compile():
    torch.manual_seed(0)
    model = Tiny()
    run = compiled(model, **INT4)
    run(ids())
    before = qcompile.report(model)
    floats = [weakref.ref(weight.untyped_storage()) for weight in (model.mlp.up.weight, model.table.weight)]
    qcompile.release(run)
    gc.collect()
    assert [storage() for storage in floats] == [None, None] and model.head.weight is model.table.weight

    results = [run(ids(count)) for count in (5, 9, 30)]
    after = qcompile.report(model)
    assert [(layer.scheme, layer.packed_bytes) for layer in after.layers] == [
        (layer.scheme, layer.packed_bytes) for layer in before.layers
    ]
    assert after.resident_bytes < before.resident_bytes / 5 and "siblings" not in after.layers[0].fused
    assert "lookup" in after.layers[1].fused and "gate" in after.layers[2].fused

    traced = released(INT4)
    assert_same_values(model, traced)
    assert torch.equal(compiled(traced)(ids(30)), results[-1])


def test_a_released_model_runs_eagerly_and_under_other_backends():
    model, plain = released(), Tiny()
    plain.load_state_dict(model.state_dict())
    expected = plain(ids())
    assert torch.equal(model(ids()), expected)
    with torch.inference_mode():
        assert torch.equal(model(ids()), expected)
    assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(ids()), expected)
    run = torch.compile(model, backend="qcompile", fullgraph=True)
    assert_close(run(ids()), expected, atol=1e-3)
    for outside in (-1, 270):  # the second is among the rows that pad the last strip
        with pytest.raises(IndexError):
            model(torch.tensor([outside]))


def test_copies_casts_and_pickles():
    model = released()
    run = compiled(model)
    expected, twin = run(ids()), copy.deepcopy(model)
    assert (
        twin.head.weight is twin.table.weight
        and torch.equal(compiled(twin)(ids()), expected)
        and graph_count() <= 2
    )
    assert torch.equal(compiled(model.to("cpu"))(ids()), expected)
    twin.load_state_dict(Tiny().state_dict())
    assert torch.equal(run(ids()), expected)

    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    assert_same_values(model, torch.load(file))

    model.bfloat16()
    assert_close(run(ids()).float(), expected, atol=0.2)
    assert sum(layer.float_bytes for layer in qcompile.report(model).layers) == 2 * 256


@pytest.mark.parametrize("source", ["float", "released", "one sibling"])
def test_load_state_dict_requantizes(source):
    model, other = released(), Tiny()
    run = compiled(model)
    run(ids())
    state, before = values(other), values(model)
    qcompile.release(other, WEIGHT_ONLY, ids())
    if source == "one sibling":
        model.load_state_dict({"mlp.up.weight": state["mlp.up.weight"]}, strict=False)
        assert torch.equal(model.mlp.gate.weight, before["mlp.gate.weight"])
        assert (model.mlp.up.weight - state["mlp.up.weight"]).abs().mean() < 0.003
    else:
        model.load_state_dict(state if source == "float" else other.state_dict())
        assert_same_values(model, other)
    assert_close(run(ids()), model(ids()), atol=1e-3)


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.mul_(2),
        lambda w: w.data[3].zero_(),
        lambda w: w.t().__setitem__(0, 1.0),
        lambda w: torch.neg(w, out=w),
    ],
)
def test_no_write_is_lost_silently(write):
    model = SwiGLU()
    qcompile.release(model, INT4, torch.ones(1, 256))
    with pytest.raises(RuntimeError, match="cannot change a released weight"):
        write(model.up.weight)


def test_a_calibration_is_kept_and_cannot_be_redone():
    model, x = SwiGLU(), torch.randn(64, 256)
    expected = compiled(model, **qcompile.calibrate(model, [x], {**INT4, "exclude": ["down"]}))(x)
    qcompile.release(model)
    assert torch.equal(compiled(model)(x), expected) and schemes(model)["down"] is None
    with pytest.raises(RuntimeError, match="cannot be worked out from new values"):
        model.load_state_dict(SwiGLU().state_dict())
    with pytest.raises(ValueError, match="is released"):
        qcompile.calibrate(model, [x])


@pytest.mark.parametrize(
    ("options", "message"),
    [({"weights": "int8"}, "was released as int4"), ({"exclude": "mlp"}, "has no float weight")],
)
def test_options_that_contradict_it_are_refused(options, message):
    with pytest.raises(Exception, match=message):
        compiled(released(), **options)(ids())


def test_a_refusal_leaves_every_float_weight():
    model = Tiny()
    with pytest.raises(ValueError, match="example_inputs"):
        qcompile.release(model)
    model.matrix[3, 3] = torch.nan
    with pytest.raises(ValueError, match="'matrix' holds NaN"):
        qcompile.release(model, INT4, ids())
    assert {type(weight) for weight in model.parameters()} == {torch.nn.Parameter}


def test_the_packs_die_with_the_model():
    model = released()
    compiled(model)(ids())
    pack = weakref.ref(model.mlp.up.weight.held.place.pack.tensors[0])
    del model
    gc.collect()
    assert pack() is None


def test_under_emulation_the_table_is_looked_up_in_a_gpus_layout():
    model = released()
    assert_close(compiled(model, emulate="sm_90")(ids()), model(ids()), atol=1e-3)


@pytest.mark.gpu
def test_it_moves_to_a_gpu_and_back():
    model = released()
    before, expected = values(model), model(ids())
    assert_close(compiled(model.cuda())(ids().cuda()).cpu(), expected, atol=1e-2)
    assert_same_values(model.cpu(), before)
