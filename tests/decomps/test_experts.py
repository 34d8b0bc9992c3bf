import pytest
import torch
from torch.export import Dim

from support.converting import assert_converts


@pytest.mark.parametrize("dynamic", [None, [{1: Dim.DYNAMIC}]])
def test_mixture_of_experts(dynamic):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MixtralConfig(vocab_size=50, num_hidden_layers=1, num_local_experts=4, **sizes)
    model = transformers.MixtralModel(config).eval()
    for parameter in model.layers[0].mlp.parameters():
        torch.nn.init.normal_(parameter)
    ids = torch.randint(50, (1, 6))
    others = [(ids * 0,), *([(ids[:, :1],), (ids.repeat(1, 3),)] if dynamic else [])]  # some experts get no token
    assert_converts(lambda ids: model(ids, use_cache=False)[0], ids, also=others, dynamic=dynamic)
