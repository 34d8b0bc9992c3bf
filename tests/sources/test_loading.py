"""MODEL in every form, and --weights."""

import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from support.model_files import NET, folder, write  # noqa: F401
from torch2tfl import ConversionError
from torch2tfl.errors import WrongUsage
from torch2tfl.sources.arguments import parse_arguments
from torch2tfl.sources.loading import load_source


def load(model, *inputs, **options):
    return load_source(parse_arguments(model, inputs, **options))


def shapes(source):
    return {name: tuple(value.shape) for name, value in source.kwargs.items()}


@pytest.mark.parametrize(
    ("code", "args", "kwargs"),
    [
        ("", 0, []),
        ("model = Net()\nalias = model\nloss = nn.CrossEntropyLoss()", 0, []),
        ("activation = nn.ReLU()", 0, []),
        ("def get_model(): return nn.DataParallel(Net())", 0, []),
        ("def get_model(): return torch.compile(Net(), backend='eager')", 0, []),
        ("def get_model(): return Net(), torch.ones(2, 3)", 1, []),
        ("def get_model(): return Net(), (torch.ones(2, 3),)", 1, []),
        ("def get_model(): return Net(), {'x': torch.ones(2, 3)}", 0, ["x"]),
        ("def get_model(): return Net(), (), {'x': torch.ones(2, 3)}", 0, ["x"]),
        ("import argparse\nargparse.ArgumentParser().parse_args()\nif __name__ == '__main__': 1 / 0", 0, []),
    ],
)
def test_what_a_model_file_may_hold(code, args, kwargs):
    source = load(write(NET, code))
    assert (type(source.model).__name__, len(source.args), list(source.kwargs)) == ("Net", args, kwargs)


@pytest.mark.parametrize("name", ["src/my-net.v2.py", "src/json.py"])
def test_a_file_of_any_name_imports_its_neighbours(name):
    write(NET, name="src/layers.py")
    write("from layers import Net", name=name)
    assert load(f"{name}:Net", model_args=["width=7"]).model.fc.out_features == 7
    assert hasattr(sys.modules["json"], "dumps")


@pytest.mark.parametrize("model", ["zoo/top.py", "zoo.top:Top"])
def test_packages(model):
    write("from .top import Top", name="zoo/__init__.py")
    write(NET, name="zoo/base.py")
    write("from .base import Net\nclass Top(Net): pass", name="zoo/top.py")
    assert type(load(model).model).__name__ == "Top"


def test_construction_is_seeded():
    write(
        NET, "import numpy, random\ndef get_model(): return Net(), torch.tensor(numpy.random.rand() + random.random())"
    )
    first, second = load("net.py"), load("net.py")
    assert torch.equal(first.model.fc.weight, second.model.fc.weight)
    assert first.args == second.args


@pytest.mark.parametrize(
    ("step", "random"),
    [
        ("pass", True),
        ("net.fc.weight.data.normal_(); nn.init.zeros_(net.fc.bias)", True),
        ("net.load_state_dict({'fc.weight': torch.ones(4, 3)}, strict=False)", True),
        ("net.load_state_dict({'fc.weight': torch.ones(4, 3), 'fc.bias': torch.ones(4)})", False),
        ("net(torch.ones(3)).sum().backward(); torch.optim.SGD(net.parameters()).step()", False),
        ("net = nn.ReLU()", False),
    ],
)
def test_random_weights_get_a_notice(step, random):
    source = load(write(NET, f"def get_model():\n net = Net()\n {step}\n return net, torch.randn(3)"))
    assert any("random weights" in notice for notice in source.notices) == random


@pytest.mark.parametrize(
    ("code", "name", "message"),
    [
        ("x = 1", "", "no get_model"),
        (NET + "class Big(Net): pass", "", "several models: Net, Big.*net.py:Big"),
        (NET, ":Nett", "has no Nett. It has: Net"),
        ("x = 1 / 0", "", r"ZeroDivisionError(.|\n)*net.py:3   x = 1 / 0"),
        ("def f(:", "", r"SyntaxError(.|\n)*net.py:3"),
        ("raise SystemExit(0)", "", "SystemExit"),
        ("import absent_package", "", "No module named 'absent_package'"),
        ("def get_model(): raise KeyError('k')", "", r"get_model\(\) failed: KeyError(.|\n)*net.py:3"),
        ("def get_model(): pass", "", r"gives \(NoneType\)"),
        ("def get_model(depth): pass", "", "'depth'.*--model-arg"),
    ],
)
def test_bad_model_file(code, name, message):
    with pytest.raises(ConversionError, match=message):
        load(write(code) + name)


def test_model_arg_needs_a_taker():
    with pytest.raises(WrongUsage, match=r"Net\(width\).*'depth'"):
        load(write(NET), model_args=["depth=2"])
    with pytest.raises(WrongUsage, match="already built"):
        load(write(NET, "model = Net()"), model_args=["width=2"])


def test_program():
    program = torch.export.export(nn.Linear(3, 2), (torch.ones(2, 3),), dynamic_shapes=[{0: torch.export.Dim("n")}])
    torch.export.save(program, "p.pt2")
    assert load("p.pt2").args[0].shape == (2, 3)
    assert load("p.pt2", "input=5,3").args[0].shape == (5, 3)
    with pytest.raises(WrongUsage, match="settled on export"):
        load("p.pt2", "n,3")
    Path("cut.pt2").write_bytes(Path("p.pt2").read_bytes()[:500])
    with pytest.raises(ConversionError, match="truncated"):
        load("cut.pt2")


STATE = {"fc.weight": torch.full((4, 3), 2.0), "fc.bias": torch.zeros(4)}


@pytest.mark.parametrize("container", [None, "state_dict", "model_state_dict", "model"])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "_orig_mod.module."])
def test_checkpoint_forms(container, prefix):
    state = {prefix + key: value for key, value in STATE.items()}
    torch.save({container: state, "epoch": 3} if container else state, "w.pt")
    source = load(write(NET), weights=Path("w.pt"))
    assert torch.equal(source.model.fc.weight, STATE["fc.weight"])
    assert source.notices == []


def test_a_models_own_module_prefix_is_kept():
    torch.save({f"module.{key}": value for key, value in STATE.items()}, "w.pt")
    source = load(write(NET, "model = nn.ModuleDict({'module': Net()})"), weights=Path("w.pt"))
    assert torch.equal(source.model.module.fc.weight, STATE["fc.weight"])


@pytest.mark.parametrize("name", ["w.safetensors", "w.bin"])
def test_tied_weights_in_safetensors(name):
    safetensors.torch.save_file({"0.weight": torch.ones(5, 3)}, name)
    write("model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))\nmodel[1].weight = model[0].weight")
    assert torch.equal(load("net.py", weights=Path(name)).model[1].weight, torch.ones(5, 3))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            {"fc.weight": torch.ones(2, 3), "head.bias": torch.ones(1)},
            r"missing: fc.bias\n.*extra: head.bias\n.*misshapen: fc.weight is \[2, 3\] in the file but \[4, 3\]",
        ),
        ({"ema": None, "epoch": 1}, "no tensors, only ema, epoch"),
        ({"net": {"other.weight": torch.ones(1)}}, r"under net, do not fit(.|\n)*extra: other.weight"),
        ({f"model.{key}": x for key, x in (STATE | {"gate": torch.ones(1)}).items()}, "1 extra: gate"),
        (b"", "cannot read|neither"),
        (b"version https://git-lfs", "cannot read|neither"),
    ],
)
def test_bad_weights(content, message):
    Path("w.pt").write_bytes(content) if isinstance(content, bytes) else torch.save(content, "w.pt")
    with pytest.raises(ConversionError, match=message):
        load(write(NET), weights=Path("w.pt"))


@pytest.mark.parametrize(("model", "package"), [("timm:x", "timm"), ("hf:x", "transformers")])
def test_missing_optional_package(model, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ConversionError, match=f"pip install {package}"):
        load(model)


def test_timm():
    source = load("timm:test_vit", model_args=["pretrained=false", "in_chans=1"])
    assert source.args[0].shape == (1, 1, 160, 160)
    assert "random weights" in source.notices[0]
    torch.save(source.model.state_dict(), "w.pt")
    assert load("timm:test_vit", model_args=["in_chans=1"], weights=Path("w.pt")).notices == []


def test_torchvision():
    source = load("torchvision:squeezenet1_1", model_args=["num_classes=3"])
    assert (source.args[0].shape, source.model.num_classes) == ((1, 3, 224, 224), 3)
    assert "weights=DEFAULT" in source.notices[0]


@pytest.mark.parametrize("hub", ["timm", "torchvision"])
def test_a_misspelt_name_gets_suggestions(hub):
    with pytest.raises(WrongUsage, match=r"Close names:.*resnet18"):
        load(f"{hub}:resnett18")


SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
TEXT = {"input_ids": (1, 128), "attention_mask": (1, 128)}
SEQ2SEQ = {"d_model": 8, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}


def save_pretrained(architecture, **config):
    import transformers

    builder = getattr(transformers, architecture)
    builder(builder.config_class(**config)).save_pretrained("saved")
    return "hf:saved"


@pytest.mark.parametrize(
    ("architecture", "config", "inputs"),
    [
        ("BertForSequenceClassification", SMALL, TEXT),
        ("GPT2LMHeadModel", {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 32}, dict.fromkeys(TEXT, (1, 32))),
        (
            "T5ForConditionalGeneration",
            {"d_model": 8, "d_ff": 8, "num_layers": 1},
            TEXT | {"decoder_input_ids": (1, 128)},
        ),
        ("ViTForImageClassification", SMALL | {"image_size": 32}, {"pixel_values": (1, 3, 32, 32)}),
        (
            "Wav2Vec2ForCTC",
            SMALL | {"conv_dim": [4] * 7, "num_conv_pos_embedding_groups": 2},
            {"input_values": (1, 16000)},
        ),
        (
            "WhisperForConditionalGeneration",
            SEQ2SEQ | {"d_model": 12, "max_source_positions": 10, "max_target_positions": 6},
            {"input_features": (1, 80, 20), "decoder_input_ids": (1, 6)},
        ),
        (
            "CLIPModel",
            {"text_config": SMALL, "vision_config": SMALL | {"image_size": 32}},
            {"input_ids": (1, 77), "pixel_values": (1, 3, 32, 32), "attention_mask": (1, 77)},
        ),
    ],
)
def test_huggingface(architecture, config, inputs):
    source = load(save_pretrained(architecture, **config))
    assert (type(source.model).__name__, shapes(source), source.notices) == (architecture, inputs, [])
    assert "past_key_values" not in source.model(**source.kwargs)


def test_huggingface_mask_follows_the_tokens():
    source = load(save_pretrained("BertModel", **SMALL), "batch,length", dims=["length=9"])
    assert shapes(source) == {"input_ids": (1, 9), "attention_mask": (1, 9)}
    assert source.kwargs["attention_mask"].all()
    assert source.dynamic_shapes["input_ids"] == source.dynamic_shapes["attention_mask"]


def test_huggingface_image_size_is_the_processors():
    model = save_pretrained("Dinov2Model", **SMALL, image_size=56)
    Path("saved/preprocessor_config.json").write_text('{"crop_size": {"height": 28, "width": 42}}')
    assert shapes(load(model)) == {"pixel_values": (1, 3, 28, 42)}
