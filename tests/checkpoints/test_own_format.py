import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import qcompile
from qcompile.checkpoints import directories
from tests.checkpoints.support import INT4, Tiny, assert_same_values, empty, ids, values
from tests.support import SwiGLU, compiled, schemes

VERSION_1 = Path(__file__).with_name("version_1")
"""Never to be rewritten: it stands for what users have saved."""


def test_a_meta_model_gives_the_same_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(directories, "SHARD_BYTES", 100_000)
    model, options = Tiny().bfloat16(), {**INT4, "exclude": ["mlp.down"]}
    qcompile.release(model, {**options, "dump": "elsewhere"}, ids())
    qcompile.save(model, tmp_path)
    loaded = empty()
    assert qcompile.load(loaded, tmp_path) == options and len(list(tmp_path.iterdir())) > 3
    assert torch.equal(compiled(loaded)(ids()), compiled(model)(ids()))
    assert schemes(loaded) == schemes(model) and schemes(loaded)["mlp.down"] is None
    assert loaded.head.weight is loaded.table.weight


@pytest.mark.parametrize(
    "options", [{"mode": "static", "weights": "fp8"}, {**INT4, "algorithm": "hqq"}], ids=str
)
def test_a_model_that_still_has_its_floats(options, tmp_path):
    model, x = SwiGLU(hidden=257), torch.randn(40, 256)
    expected = compiled(model, **qcompile.calibrate(model, [x], options))(x)
    qcompile.save(model, tmp_path)
    loaded = SwiGLU(hidden=257)
    assert torch.equal(compiled(loaded, **qcompile.load(loaded, tmp_path))(x), expected)
    assert [layer.error for layer in qcompile.report(loaded).layers] == [
        layer.error for layer in qcompile.report(model).layers
    ]


def version_1_model():
    """A layer for each kind of field."""
    layers = nn.Sequential(
        nn.Embedding(9, 40), *(nn.Linear(40, 40) for _ in range(7)), nn.Linear(40, 9, bias=False)
    )
    layers[-1].weight = layers[0].weight
    return layers


def test_version_1_opens_whole(tmp_path):
    model = empty(version_1_model)
    qcompile.load(model, VERSION_1)
    assert_same_values(model, load_file(VERSION_1 / "values.safetensors"))
    assert len(set(schemes(model).values())) == 8
    qcompile.save(model, tmp_path)
    qcompile.load(again := empty(version_1_model), tmp_path)
    assert_same_values(again, model)


def change_manifest(change):
    def damage(folder):
        manifest = json.loads((folder / "qcompile.json").read_text())
        change(manifest)
        (folder / "qcompile.json").write_text(json.dumps(manifest))

    return damage


def change_tensor(key, change):
    def damage(folder):
        (path,) = folder.glob("qcompile-*")
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        save_file({**tensors, key: change(tensors[key]).contiguous()}, path)

    return damage


def truncate(pattern):
    return lambda folder: (path := next(folder.glob(pattern))).write_bytes(path.read_bytes()[:-9])


DAMAGES = {
    "truncated or damaged": truncate("qcompile-*"),
    "truncated, or not valid JSON": truncate("qcompile.json"),
    "is missing": lambda folder: next(folder.glob("qcompile-*")).unlink(),
    "format version 2": change_manifest(lambda m: m.update(version=2, families=None)),
    "manifest is damaged": change_manifest(lambda m: m["families"][0].pop("inputs")),
    "scheme or siblings that cannot be": change_manifest(
        lambda m: m["families"][0]["weights"].update(group_size="1; abort()")
    ),
    "may not set the option 'inductor'": change_manifest(
        lambda m: m["options"].update(inductor={"cpp.cxx": "sh"})
    ),
    "another architecture: it lacks the model's '1.bias'": change_manifest(
        lambda m: m["floats"].pop("1.bias")
    ),
    "'5.weight': its codes are": change_tensor("5.weight", lambda codes: codes[1:]),
    "'4.weight': its scale is": change_tensor("4.weight.scale", lambda scale: scale[1:]),
    "its scale holds NaN": change_tensor("3.weight.scale", lambda scale: scale / 0),
    r"'6.bias' is \[39\] in the checkpoint": change_tensor("6.bias", lambda bias: bias[1:]),
}


@pytest.mark.parametrize("message", DAMAGES)
def test_a_damaged_checkpoint_is_named_and_changes_nothing(message, tmp_path):
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    DAMAGES[message](tmp_path)
    model = version_1_model()
    before = values(model)
    with pytest.raises(ValueError, match=message):
        qcompile.load(model, tmp_path)
    assert_same_values(model, before)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_as_an_editor_saves_it(encoding, tmp_path):
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    manifest = json.loads((VERSION_1 / "qcompile.json").read_text())
    (tmp_path / "qcompile.json").write_text(json.dumps(manifest, indent=2), encoding=encoding, newline="\r\n")
    assert qcompile.load(empty(version_1_model), tmp_path) == manifest["options"]


def test_another_architecture_or_width(tmp_path):
    qcompile.release(model := Tiny(), INT4, ids())
    qcompile.save(model, tmp_path)
    with pytest.raises(ValueError, match="another architecture"):
        qcompile.load(SwiGLU(), tmp_path)
    with pytest.raises(ValueError, match=r"is \[300, 256\] in the checkpoint and \[320, 256\] in the model"):
        qcompile.load(Tiny(hidden=320), tmp_path)


@pytest.mark.parametrize("files_written", [0, 2])
def test_an_interrupted_save_leaves_the_last_checkpoint(files_written, tmp_path, monkeypatch):
    monkeypatch.setattr(directories, "SHARD_BYTES", 1000)
    qcompile.load(first := version_1_model(), VERSION_1)
    qcompile.save(first, tmp_path)
    before, state, calls = sorted(tmp_path.iterdir()), values(first), iter(range(99))

    def failing(tensors, path):
        save_file(tensors, path)
        if next(calls) == files_written:
            raise KeyboardInterrupt

    first[1].bias += 1
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(directories, "save_file", failing)
        qcompile.save(first, tmp_path)
    qcompile.load(loaded := version_1_model(), tmp_path)
    assert_same_values(loaded, state)
    assert sorted(tmp_path.iterdir()) == before
    qcompile.save(first, tmp_path)
    assert len(list(tmp_path.iterdir())) == len(before)


def test_nothing_to_save_or_load(tmp_path):
    with pytest.raises(ValueError, match="Nothing in the model is quantized"):
        qcompile.save(Tiny(), tmp_path)
    with pytest.raises(ValueError, match="reads no pickles"):
        qcompile.load(Tiny(), tmp_path)
