"""Text classifiers and rerankers, in our own `run` and in MediaPipe."""

import json
import subprocess
import sys

import pytest
import torch
from torch import nn

import torch2tfl
from support import text_models
from support.mediapipe_tasks import answers
from support.text_models import TEXTS, answer, scores, tokenizer
from torch2tfl import ConversionError, Task
from torch2tfl.tasks.scores import same_classes

LABELS = ["good", "so so", "fâcheux"]


def classifier(kind="BertForSequenceClassification", **settings):
    return text_models.model(kind, **{"id2label": dict(enumerate(LABELS))} | settings)


def named(values, tolerance=1e-4):
    return pytest.approx(dict(zip(LABELS, values.tolist(), strict=True)), abs=tolerance)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    folder, module = tmp_path_factory.mktemp("bert"), classifier()
    module.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    model = torch2tfl.convert(f"hf:{folder}", task="auto")
    model.save(folder / "app.tflite")
    return folder, module, model


def test_mediapipe_and_run_give_the_models_probabilities(saved):
    _, module, model = saved
    wanted = [named(answer(module, tokenizer(), text).softmax(0)) for text in TEXTS]
    assert [scores(model.run(text=text)) for text in TEXTS] == wanted
    found = [one["classifications"][0]["categories"] for one in answers(model, "TextClassifier", *TEXTS)]
    assert [{one["category_name"]: one["score"] for one in each} for each in found] == wanted


def test_a_file_is_verified_from_its_own_record(saved):
    assert torch2tfl.verify(f"hf:{saved[0]}", saved[2])


def test_run_needs_neither_torch_nor_transformers_and_tells_of_a_cut(saved):
    folder, module, _ = saved
    long = "the film was dull " * 30
    (folder / "lines.txt").write_text(f"{TEXTS[0]}\r\n\r\n  \r\n{long}", "utf-8-sig", newline="")
    command = [
        sys.executable,
        "-Ximporttime",
        "-m",
        "torch2tfl",
        "run",
        folder / "app.tflite",
        folder / "lines.txt",
        "--json",
    ]
    result = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stdout + result.stderr
    wanted = [answer(module, tokenizer(), text, truncation=True, max_length=40) for text in (TEXTS[0], long)]
    assert list(map(scores, json.loads(result.stdout)["results"])) == [named(one.softmax(0)) for one in wanted]
    assert (result.stdout + result.stderr).count("is cut to the 40 tokens") == 1
    imported = {line.split()[-1] for line in result.stderr.splitlines() if line.startswith("import time")}
    assert imported & {"torch", "transformers", "tokenizers.models"} == {"tokenizers.models"}


@pytest.mark.parametrize(("problem", "finish"), [("multi_label_classification", torch.sigmoid), ("regression", abs)])
def test_other_heads(problem, finish):
    module = classifier(problem_type=problem)
    module.classifier.bias.data += 10 * (problem == "regression")
    model = torch2tfl.convert(module, task=Task("auto", processor=tokenizer()))
    assert scores(model.run(text=TEXTS[0])) == named(finish(answer(module, tokenizer(), TEXTS[0])))


def test_robertas_positions_are_fewer_than_its_table():
    own = tokenizer(("<unk>", "<pad>", "<s>", "</s>"), pad=1)
    module, long = classifier("RobertaForSequenceClassification", type_vocab_size=1), "the film " * 30
    model = torch2tfl.convert(module, task=Task("auto", processor=own))
    with pytest.warns(match="the text is cut to the 38 tokens"):
        found = model.run(text=long)
    assert scores(found) == named(answer(module, own, long, truncation=True, max_length=38).softmax(0))


def test_a_reranker_scores_a_pair():
    module = classifier(id2label={0: "LABEL_0"})
    model = torch2tfl.convert(module, task=Task("auto", processor=tokenizer()))
    want = answer(module, tokenizer(), *TEXTS).sigmoid().item()
    assert scores(model.run(text="\t".join(TEXTS))) == {"score": pytest.approx(want, abs=1e-4)}


def test_a_single_score_must_be_near():
    def of(score):
        return {"classes": [{"label": "score", "score": score}]}

    assert (same_classes(of(0.9), of(0.85)), same_classes(of(0.9), of(0.3))) == (1, 0)


def test_a_decoder_finds_its_last_token_in_mediapipes_padding():
    own = tokenizer(("<unk>", "<pad>", "<s>", "</s>"), pad=1)
    module = classifier("GPT2ForSequenceClassification", pad_token_id=1)
    model = torch2tfl.convert(module, task=Task("auto", processor=own))
    found = answers(model, "TextClassifier", TEXTS[1])[0]["classifications"][0]["categories"]
    assert {one["category_name"]: one["score"] for one in found} == named(answer(module, own, TEXTS[1]).softmax(0))


@pytest.mark.parametrize(("kind", "reason"), [({"bpe": True}, "no BPE"), ({"lower_case": False}, "cased")])
def test_a_tokenizer_that_mediapipe_lacks(kind, reason):
    module, own = classifier(), tokenizer(**kind)
    with pytest.warns(match=f"MediaPipe cannot open this file: .*{reason}"):
        model = torch2tfl.convert(module, task=Task("auto", processor=own))
    assert scores(model.run(text=TEXTS[0])) == named(answer(module, own, TEXTS[0]).softmax(0))


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(70, 8), nn.Linear(8, 3)

    def forward(self, words, keep):
        return self.head((self.table(words) * keep[..., None]).sum(1))


class WithPaddingMask(Own):
    def forward(self, words, key_padding_mask):
        return super().forward(words, ~key_padding_mask).softmax(-1)


class WithLength(Own):
    def forward(self, batch):
        return super().forward(batch["words"], torch.arange(16) < batch["lengths"][:, None]).sigmoid()


IDS = torch.arange(16)[None]


@pytest.mark.parametrize(
    ("kind", "args", "finish"),
    [
        (Own, (IDS, torch.ones(1, 16)), nn.Softmax(0)),
        (WithPaddingMask, (IDS, IDS > 12), nn.Softmax(0)),
        (WithLength, ({"lengths": torch.tensor([9]), "words": IDS},), torch.sigmoid),
    ],
)
def test_a_model_of_ones_own(kind, args, finish):
    module, own = kind(), tokenizer().backend_tokenizer
    model = torch2tfl.convert(module, args, task=Task("text-classification", labels=LABELS, processor=own))
    want = module.head(module.table(torch.tensor(own.encode(TEXTS[0]).ids)).sum(0))
    assert scores(model.run(text=TEXTS[0])) == named(finish(want))
    assert own.padding is None and own.truncation is None


@pytest.mark.parametrize(
    "options",
    [
        {"quantize": "int8", "calibration": TEXTS * 4},
        {"quantize": "dynamic-int8", "target": "gpu"},
        {"target": "micro"},
        {"quantize": "fp16", "min_runtime": "2.14"},
    ],
    ids=str,
)
def test_modes_and_targets(options):
    module = classifier(initializer_range=0.15)
    model = torch2tfl.convert(module, task=Task("auto", processor=tokenizer()), **options)
    assert scores(model.run(text=TEXTS[0])) == named(answer(module, tokenizer(), TEXTS[0]).softmax(0), 0.03)


def test_a_recurrent_model_is_not_for_mediapipe():
    class Recurrent(Own):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(8, 8, batch_first=True)

        def forward(self, words):
            return self.head(self.lstm(self.table(words))[0][:, -1])

    module, own = Recurrent(), tokenizer()
    with pytest.warns(match="MediaPipe Tasks takes no file with a loop"):
        model = torch2tfl.convert(module, IDS, task=Task("text-classification", labels=LABELS, processor=own))
    ids = own(TEXTS[0], padding="max_length", max_length=16, return_tensors="pt").input_ids
    assert scores(model.run(text=TEXTS[0])) == named(module(ids)[0].softmax(0))


def test_calibration_samples_for_the_bare_model():
    module, own = classifier(initializer_range=0.15), tokenizer()
    samples = [own(text, return_tensors="pt") for text in TEXTS]
    options = {"task": Task("auto", processor=own), "quantize": "int8", "verify": False}
    files = [bytes(torch2tfl.convert(module, calibration=data, **options)) for data in (samples, TEXTS)]
    assert files[0] == files[1]


def test_refusals():
    task = Task("text-classification", processor=tokenizer())
    for module, args, how, reason in [
        (Own(), (IDS, IDS > -1), Task("text-classification"), "needs the model's tokenizer"),
        (Own(), (IDS, torch.randn(1, 1)), task, "cannot tell what to give for keep"),
        (nn.Linear(4, 2), (torch.randn(1, 4),), task, "takes token ids"),
        (classifier(vocab_size=50), (), task, "the tokenizer has 66 tokens, but the model has 50"),
        (classifier("GPT2ForSequenceClassification"), (), task, "no pad_token_id"),
    ]:
        with pytest.raises(ConversionError, match=reason):
            torch2tfl.convert(module, args, task=how)
