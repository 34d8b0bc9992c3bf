"""--weights on checkpoints as trainers write them."""

import argparse
import collections
import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from support.model_files import NET, folder, write  # noqa: F401
from torch2tfl import ConversionError
from torch2tfl.errors import WrongUsage
from torch2tfl.sources.arguments import parse_arguments
from torch2tfl.sources.loading import load_source

STATE = {"fc.weight": torch.full((4, 3), 2.0), "fc.bias": torch.ones(4)}
OTHER = {key: -value for key, value in STATE.items()}


def behind(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def notices(weights="w.pt", key=None):
    """Those of a load that must give STATE."""
    source = load_source(parse_arguments(write(NET), weights=Path(weights), weights_key=key))
    torch.testing.assert_close(source.model.state_dict(), STATE)
    return " ".join(source.notices)


class Touching:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_nothing_else_in_a_checkpoint_runs(zipped, protocol):
    write("open('ran', 'w')\nclass Config(dict): pass\nclass Tagged(torch.Tensor): pass", name="trainer.py")
    sys.path.insert(0, ".")
    import trainer

    Path("ran").unlink()
    config = trainer.Config(rate=np.float64(0.1), table=np.ones(3), folder=Path("runs"), kinds={int, frozenset([1])})
    config["itself"] = config
    state = collections.defaultdict(list, STATE | {"fc.bias": STATE["fc.bias"].as_subclass(trainer.Tagged)})
    optimizer = torch.optim.Adam(nn.Linear(2, 2).parameters())
    extras = [config, argparse.Namespace(a=1), Touching(), optimizer, collections.deque([b"x"]), torch.device("cuda")]
    contents = {"run": {"net_g": state}, "extras": extras, "best": torch.ones(1), "loss": nn.MSELoss()}
    torch.save(contents, "w.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    del sys.modules["trainer"]
    assert notices() == ""
    assert not Path("ran").exists() and "trainer" not in sys.modules


@pytest.mark.parametrize("zipped", [True, False])
def test_the_tensors_of_a_pickled_model(zipped):
    model = nn.ModuleDict({"fc": nn.Linear(3, 4)})
    model.load_state_dict(STATE)
    model.register_buffer("scratch", torch.ones(1), persistent=False)
    torch.save({"model": nn.DataParallel(model.half()), "ema": None}, "w.pt", _use_new_zipfile_serialization=zipped)
    assert notices() == ""


@pytest.mark.parametrize("prefix", ["model.", "net.module.", "student._orig_mod.backbone."])
def test_what_lies_outside_the_prefix_gets_a_notice(prefix):
    state = behind(prefix, STATE) | {"loss.weight": torch.ones(4)}
    torch.save({"state_dict": state, "optimizer": {"state": {0: {"step": torch.ones(1)}}}}, "w.pt")
    assert notices().endswith("leaves out 1 other tensor: loss.weight")


def test_a_checkpoint_from_pickle_itself():
    Path("w.pt").write_bytes(pickle.dumps({"net": STATE, "extra": Touching()}))
    assert notices() == "" and not Path("ran").exists()


def test_a_dict_for_each_part():
    torch.save({"fc": {key.removeprefix("fc."): value for key, value in STATE.items()}, "epoch": 1}, "w.pt")
    assert notices() == ""


@pytest.mark.parametrize(
    ("contents", "key"),
    [
        ({"params": OTHER, "params_ema": STATE}, "params_ema"),
        ({"state_dict": behind("model.", OTHER) | behind("ema.", STATE)}, "state_dict.ema"),
        ({"state_dict": behind("model.", OTHER) | behind("ema.module.", STATE)}, "ema"),
        ([OTHER, STATE], "1"),
    ],
)
def test_two_sets_need_a_key(contents, key):
    torch.save(contents, "w.pt")
    with pytest.raises(WrongUsage, match=f"several sets.*{key}.*--weights-key"):
        notices()
    with pytest.raises(WrongUsage, match=f"under absent. It has: .*{key}"):
        notices(key="absent")
    notices(key=key)


def test_no_key_is_needed_for_the_usual_name_or_for_equal_sets():
    torch.save({"state_dict_ema": OTHER, "state_dict": STATE}, "w.pt")
    assert "--weights-key state_dict_ema" in notices()
    torch.save({"last": STATE, "best": {key: value.clone() for key, value in STATE.items()}}, "w.pt")
    assert notices() == ""


@pytest.mark.parametrize("given", ["", "model.safetensors.index.json", "model-2-of-2.safetensors"])
def test_shards(given):
    Path("saved").mkdir()
    places = {key: f"model-{number}-of-2.safetensors" for number, key in enumerate(STATE, 1)}
    for key, name in places.items():
        safetensors.torch.save_file({key: STATE[key]}, f"saved/{name}")
    Path("saved/model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert notices(f"saved/{given}") == ""
    Path("saved/model-1-of-2.safetensors").unlink()
    with pytest.raises(ConversionError, match=r"model-1-of-2\.safetensors, a shard"):
        notices(f"saved/{given}")
