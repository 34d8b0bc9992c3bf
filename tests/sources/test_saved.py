"""Models in one file, adapters, and MODEL as a string in Python."""

import pickle
import random
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import torch2tfl
from support.converting import assert_same, runner
from support.model_files import NET, folder, write  # noqa: F401
from torch2tfl import ConversionError
from torch2tfl.errors import WrongUsage
from torch2tfl.sources.arguments import parse_arguments
from torch2tfl.sources.loading import load_source

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
X = torch.linspace(-1, 1, 6).view(2, 3)


def load(model, **options):
    return load_source(parse_arguments(model, **options))


def assert_gives(model, wanted):
    assert_same(runner(bytes(torch2tfl.convert(model, X)))(X), [wanted.detach()])


@pytest.mark.parametrize("name", ["m.pt", "m.pt2", "m.torchscript", "model"])
def test_torchscript_under_any_name(name):
    torch.jit.trace(layer := nn.Linear(3, 2), X).save(name)
    assert_same([torch2tfl.convert(Path(name))(X + 1)], [layer(X + 1).detach()])
    with pytest.raises(ConversionError, match="Give it as MODEL"):
        load(write(NET), weights=Path(name))


def test_a_file_of_the_wrong_kind_is_named_for_what_it_is():
    torch.jit.trace(layer := nn.Linear(3, 2), X).save("model")
    Path("model").write_bytes(Path("model").read_bytes()[:500])
    with pytest.raises(ConversionError, match="model is truncated"):
        load("model")
    torch.export.save(torch.export.export(layer, (X,)), "m.pt2")
    with pytest.raises(ConversionError, match=r"is an exported program.*Give it as MODEL"):
        load(write(NET), weights=Path("m.pt2"))


def test_torchscript_of_a_module_whose_name_is_no_identifier():
    model = runpy.run_path(write(NET), run_name="2nd-try.<net>")["Net"]()
    torch.jit.trace(model, X).save("m.pt")
    assert_gives("m.pt", model(X))


@pytest.mark.parametrize("wrap", [lambda model: model, torch.fx.symbolic_trace])
def test_a_model_from_pickle_itself(wrap):
    model = nn.Sequential(nn.Linear(3, 2))
    Path("m.pkl").write_bytes(pickle.dumps({"net": wrap(model)}))
    assert_gives(load("m.pkl", trust=True).model, model(X))


def test_a_checkpoint_is_no_model():
    torch.save({"w": torch.ones(1)}, "state.pt")
    with pytest.raises(WrongUsage, match=r"--weights state\.pt"):
        load("state.pt", trust=True)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickled_model_needs_trust(zipped):
    layer = nn.Linear(3, 2).half()
    torch.save(
        {"epoch": 1, "net": nn.DataParallel(layer), "loss": nn.MSELoss()}, "m", _use_new_zipfile_serialization=zipped
    )
    with pytest.raises(ConversionError, match="--trust"):
        torch2tfl.convert("m", X)
    assert_gives(load("m", trust=True).model, layer.float()(X))


def test_which_of_several_models():
    first, second = nn.Linear(3, 2), nn.Linear(3, 2)
    torch.save({"model": first, "ema": second}, "m.pt")
    assert_gives(load("m.pt", trust=True).model, second(X))
    assert_gives(load("m.pt", trust=True, weights_key="model").model, first(X))
    torch.save({"generator": first, "critic": second}, "m.pt")
    with pytest.raises(WrongUsage, match=r"generator, critic.*--weights-key"):
        load("m.pt", trust=True)


TRAINING = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--gain", default=3)
settings = parser.parse_args()

def scaled(x):
    return settings.gain * x

class Block(nn.Linear):
    def forward(self, x):
        return scaled(super().forward(x.to(self.device)))

class Top(nn.Sequential):
    pass

x = torch.linspace(-1, 1, 6).view(2, 3)
model = Top(nn.DataParallel(Block(3, 2)))
model[0].module.device = "cpu"
torch.save(model(x), "wanted.pt")
model[0].module.device, model[0].device_ids = torch.device("cuda:0"), [0]
torch.serialization.register_package(0, lambda storage: "cuda:0", lambda storage, place: None)
torch.save(model, "runs/m.pt")
"""


def test_a_model_that_a_script_saved_on_cuda():
    Path("runs").mkdir()
    subprocess.run([sys.executable, write(TRAINING, name="train.py")], check=True)
    saved = Path("runs/m.pt").read_bytes()
    assert_gives(load("runs/m.pt", trust=True).model, torch.load("wanted.pt"))
    assert Path("runs/m.pt").read_bytes() == saved
    write("class Top(nn.Module): pass", name="other.py")
    with pytest.raises(ConversionError, match=r"other\.py, train\.py define"):
        load("runs/m.pt", trust=True)
    Path("train.py").unlink()
    with pytest.raises(ConversionError, match="needs Block from the script"):
        load("runs/m.pt", trust=True)


def test_classes_beside_the_file_and_a_missing_package(monkeypatch):
    write(NET, name="runs/zoo/nets.py")
    with monkeypatch.context() as patch:
        patch.syspath_prepend("runs")
        torch.save(model := __import__("zoo.nets").nets.Net(), "runs/m.pt")
    del sys.modules["zoo"], sys.modules["zoo.nets"]
    Path("m.pt").write_bytes(Path("runs/m.pt").read_bytes())
    with pytest.raises(ConversionError, match=r"needs zoo, for zoo\.nets\.Net"):
        load("m.pt", trust=True)
    assert_gives(load("runs/m.pt", trust=True).model, model(X))
    del sys.modules["zoo"]


@pytest.mark.filterwarnings("ignore:.*random weights")
def test_a_name_in_python_leaves_the_process_as_it_was():
    write(
        NET,
        "def get_model(): return Net(), torch.ones(2, 3)\ndef get_calibration(): return torch.randn(9, 2, 3).unbind()",
    )
    before = list(sys.path), random.getstate(), torch.get_rng_state().tolist()
    model = torch2tfl.convert("net.py")
    assert before == (sys.path, random.getstate(), torch.get_rng_state().tolist())
    torch.manual_seed(0)
    assert_same([model(X)], [runpy.run_path("net.py")["Net"]()(X).detach()])
    assert torch2tfl.verify("net.py", model) and torch2tfl.check(Path("net.py"), torch.ones(5, 3))
    assert "int8" in torch2tfl.convert("net.py", quantize="int8").summary


SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 50}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("saved", "tuned", "options", "settings"),
    [
        ("BertForMaskedLM", "BertForSequenceClassification", {"num_labels": 3}, {"task_type": "SEQ_CLS"}),
        ("BertModel", "BertModel", {}, {"use_dora": True}),
        ("LlamaForCausalLM", "LlamaForCausalLM", {}, {"task_type": "CAUSAL_LM"}),
    ],
)
def test_an_adapter_is_merged(saved, tuned, options, settings):
    import peft
    import transformers

    builder = getattr(transformers, saved)
    builder(builder.config_class(**SMALL)).save_pretrained("base")
    base = getattr(transformers, tuned).from_pretrained("base", **options)
    if "Llama" in tuned:
        base.resize_token_embeddings(53)
    model = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, **settings)).eval()
    model.save_pretrained("adapter")
    Path("base").rename("moved")
    source = load("hf:adapter", model_args=["base=moved"])
    assert not any("lora" in key for key in source.model.state_dict())
    assert "classifier" not in str(source.notices)
    if "pooler" in str(source.notices):  # random in both
        source.model.bert.pooler.load_state_dict(base.bert.pooler.state_dict())
    torch.testing.assert_close(source.model(**source.kwargs)[0], model(**source.kwargs)[0], rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapters_own_tokenizer_outranks_its_bases():
    import peft

    from support import text_models

    (base := text_models.model("BertForSequenceClassification")).save_pretrained("base")
    (own := text_models.tokenizer()).save_pretrained("base")
    config = peft.LoraConfig(init_lora_weights=False, task_type="SEQ_CLS")
    (model := peft.get_peft_model(type(base).from_pretrained("base"), config).eval()).save_pretrained("adapter")
    for _ in ("the base's", "its own"):
        got = torch2tfl.convert("hf:adapter", task="auto", verify=False).run(text="the sequel")
        want = text_models.answer(model, own, "the sequel").softmax(0).tolist()
        assert text_models.scores(got) == pytest.approx(dict(zip("01", want, strict=True)), abs=1e-4)
        own.add_tokens(["sequel"])
        own.save_pretrained("adapter")
