"""Audio classifiers and CTC models, against transformers' own feature extractors on recordings without padding."""

import numpy as np
import pytest
import soundfile
import torch
import transformers
from torch import nn

import torch2tfl
from support.mediapipe_tasks import answers
from support.text_models import SIZES, scores
from torch2tfl import ConversionError, Task
from torch2tfl.tasks import ctc
from torch2tfl.tasks.audio_features import features_of
from torch2tfl.tasks.transcripts import characters_right, edit_distance

RATE, LABELS = 16_000, ["dog", "door bell", "rain"]
WAV2VEC2 = {"conv_dim": (8, 8), "conv_kernel": (10, 64), "conv_stride": (5, 32), "num_conv_pos_embeddings": 4}
EXTRACTORS = {
    "Wav2Vec2": {},
    "Whisper": {"chunk_length": 1},
    "AST": {"max_length": 98, "num_mel_bins": 32},
    "SeamlessM4T": {},
    "Parakeet": {},
}


def sound(length, seed=0):
    time, random = np.arange(length) / RATE, np.random.default_rng(seed)
    tone = np.sin(2 * np.pi * random.uniform(200, 900) * time * (1 + time)) * np.sin(9 * time)
    return (0.05 + 0.3 * tone + 0.02 * random.normal(size=length)).astype(np.float32)


def extractor(kind):
    return getattr(transformers, f"{kind}FeatureExtractor")(**EXTRACTORS[kind])


def built(kind, **settings):
    kind = getattr(transformers, kind)
    return kind(kind.config_class(**settings)).eval()


def classifier(kind):
    names = {"id2label": dict(enumerate(LABELS))}
    if kind == "Whisper":
        sizes = {"d_model": 24, "encoder_layers": 1, "encoder_ffn_dim": 32, "max_source_positions": 50}
        return built("WhisperForAudioClassification", init_std=0.1, **sizes, **names)
    sizes = SIZES | names | {"initializer_range": 0.1}
    if kind == "AST":
        return built("ASTForAudioClassification", **sizes, **EXTRACTORS[kind])
    return built("Wav2Vec2ForSequenceClassification", **sizes, **WAV2VEC2)


@torch.no_grad()
def logits(module, own, wave):
    return module(**own(wave, sampling_rate=RATE, return_tensors="pt")).logits[0]


def named(values, tolerance=1e-4):
    return pytest.approx(dict(zip(LABELS, values.tolist(), strict=True)), abs=tolerance)


@pytest.mark.parametrize("kind", EXTRACTORS)
def test_features_ignore_padding(kind):
    own, wave = extractor(kind), sound(9200)
    features = features_of(own)
    want = own(wave, sampling_rate=RATE, return_tensors="pt")[own.model_input_names[0]]
    found, _ = features(nn.functional.pad(torch.tensor(wave), (0, (features.window or RATE) - len(wave)))[None])
    torch.testing.assert_close(found[:, : want.shape[1]], want.float(), atol=2e-3, rtol=0)
    assert (
        features.samples_for(found) <= RATE
        and features(torch.ones(1, features.samples_for(found)))[0].shape == found.shape
    )


@pytest.mark.parametrize("kind", ["Wav2Vec2", "Whisper", "AST"])
def test_a_classifier_in_mediapipe_and_run(kind, tmp_path):
    module, own, wave = classifier(kind), extractor(kind), sound(9000)
    module.save_pretrained(tmp_path)
    own.save_pretrained(tmp_path)
    model = torch2tfl.convert(f"hf:{tmp_path}", task="auto")
    want = named(logits(module, own, wave).softmax(0))
    assert scores(model.run(wave)) == want
    found = answers(model, "AudioClassifier", (wave, RATE))[0][0]["classifications"][0]["categories"]
    assert {one["category_name"]: one["score"] for one in found} == want
    silent_end = np.pad(wave, (0, 3000))
    assert scores(model.run(silent_end)) == named(logits(module, own, silent_end).softmax(0))
    assert np.isfinite(list(scores(model.run(np.zeros(3))).values())).all()
    assert torch2tfl.verify(module, model)


def test_a_model_of_ones_own_hears_all_of_a_long_recording(tmp_path):
    net = nn.Sequential(nn.Conv1d(1, 4, 9, 4), nn.ReLU(), nn.AdaptiveMaxPool1d(1), nn.Flatten(), nn.Linear(4, 3))
    task = Task("audio-classification", labels=LABELS, sample_rate=8000)
    model = torch2tfl.convert(net, torch.randn(1, 1, 4000), task=task)
    wave = sound(12_000) * np.linspace(0, 3, 12_000, dtype=np.float32)
    soundfile.write(tmp_path / "long.wav", wave, 8000, "FLOAT")
    assert scores(model.run(tmp_path / "long.wav")) == named(net(torch.tensor(wave).view(3, 1, -1)).softmax(1).mean(0))
    own = list(torch.tensor(wave).view(3, 1, 1, -1)) * 2
    quantized = torch2tfl.convert(net, own[0], task=task, quantize="int8", calibration=own)
    assert scores(quantized.run(wave)) == pytest.approx(scores(model.run(wave)), abs=0.02)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("AST", {"quantize": "int8"}),
        ("Wav2Vec2", {"quantize": "int8"}),
        ("Whisper", {"quantize": "dynamic-int8"}),
        ("Wav2Vec2", {"target": "micro"}),
        ("AST", {"target": "gpu", "quantize": "fp16"}),
    ],
    ids=str,
)
def test_modes_and_targets(kind, options, tmp_path):
    module, own, wave = classifier(kind), extractor(kind), sound(9000)
    for seed in range(1, 9):
        soundfile.write(tmp_path / f"{seed}.FLAC", sound(2000 * seed + 3000, seed), RATE)
    data = {"calibration": tmp_path} if "quantize" in options else {}
    model = torch2tfl.convert(module, task=Task("auto", processor=own), **options, **data)
    assert scores(model.run(wave)) == named(logits(module, own, wave).softmax(0), 0.03)


@pytest.mark.parametrize("dynamic", [False, True])
def test_ctc_gives_the_tokenizers_text(dynamic, tmp_path):
    (tmp_path / "vocab.json").write_text('{"A": 0, "B": 1, "|": 2, "<pad>": 3, "É": 4}', "utf-8")
    tokenizer, own = transformers.Wav2Vec2CTCTokenizer(tmp_path / "vocab.json"), extractor("Wav2Vec2")
    module = built("Wav2Vec2ForCTC", vocab_size=5, pad_token_id=3, initializer_range=0.3, **SIZES, **WAV2VEC2)
    task = Task("auto", processor=transformers.Wav2Vec2Processor(own, tokenizer))
    shapes = ({1: torch.export.Dim("time")},) if dynamic else None
    with pytest.warns(match="MediaPipe has no task for CTC"):
        model = torch2tfl.convert(module, torch.randn(1, RATE), task=task, dynamic_shapes=shapes)
    for wave in (sound(5000), sound(RATE, 1)):
        want = " ".join(tokenizer.decode(logits(module, own, wave).argmax(-1)).split())
        assert len(want) > 8 and model.run(wave) == {"text": want}
    assert dynamic or torch2tfl.verify(module, model, torch.randn(1, RATE), trials=0)


@pytest.mark.parametrize("kind", ["Data2VecAudio", "Wav2Vec2Conformer"])
def test_padding_changes_no_frame(kind):
    module = built(f"{kind}ForCTC", vocab_size=3, initializer_range=0.1, **SIZES, **WAV2VEC2)
    own, wave = extractor("Wav2Vec2"), sound(9000)
    model = torch2tfl.convert(module, torch.randn(1, RATE), task=Task("auto", processor=own, labels=["_", "a", "b"]))
    found, want = model(torch.tensor(np.pad(wave, (0, 7000)))[None])["probabilities"][0], logits(module, own, wave)
    torch.testing.assert_close(found[: len(want)], want.softmax(-1))
    assert (found[len(want) :] == torch.tensor([1, 0, 0])).all()
    assert not any(one._forward_hooks or one._forward_pre_hooks for one in module.modules())


class Levels(nn.Module):
    """It hears token n wherever the samples are n / 10, and gives [batch, tokens, frames]."""

    def forward(self, wave):
        return -(wave[:, None, 50::100] * 10 - torch.arange(5.0)[:, None]).square()


def test_ctc_of_ones_own_loses_nothing_between_windows():
    labels = ["a", "b", "c", "|", "<blank>"]
    model = torch2tfl.convert(Levels(), torch.rand(1, 6000), task=Task("speech-to-text", labels=labels))
    text = " ".join(["abba", "cab", "aaa", "c", "bacca"] * 9)
    frames = [one for char in text for one in [labels.index(char.replace(" ", "|"))] * 2 + [4] * 3]
    assert model.run(np.repeat(frames, 100) / 10) == {"text": text}


@pytest.mark.parametrize("drift", [-2, -1, 1, 2])
def test_windows_may_place_tokens_differently(drift):
    tokens = np.random.default_rng(0).integers(1, 4, 60)
    frames = np.zeros(200, int)
    frames[10:190:3] = tokens
    windows = [(10 * at, np.eye(4)[np.roll(frames, drift * (at // 40 % 2))[at : at + 80]]) for at in range(0, 121, 40)]
    assert ctc.decode(windows, 800, blank=0) == tokens.tolist()


def test_character_errors():
    assert [edit_distance(*pair) for pair in [("kitten", "sitting"), ("", "ab"), ("ab", ""), ("a", "xxa")]] == [
        3,
        2,
        2,
        2,
    ]
    assert characters_right({"text": "home"}, {"text": "hone"}) == 0.75
    assert characters_right({"text": ""}, {"text": "noise"}) == 0


def test_refusals():
    whisper = Task("auto", processor=extractor("Whisper"), sample_rate=8000)
    for module, args, task, reason in [
        (classifier("Whisper"), (), whisper, "takes 16000 samples a second, not 8000"),
        (classifier("AST"), (), "auto", "needs the model's feature extractor"),
        (nn.Conv2d(1, 2, 3), (torch.randn(1, 1, 40, 40),), "audio-classification", "takes mono samples"),
        (Levels(), (torch.rand(1, 6000),), "speech-to-text", "needs the model's tokens"),
        (Levels(), (torch.rand(1, 6000),), Task("speech-to-text", labels=["a"]), "has 1 label"),
    ]:
        with pytest.raises(ConversionError, match=reason):
            torch2tfl.convert(module, args, task=task)
