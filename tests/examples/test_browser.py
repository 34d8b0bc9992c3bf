"""The example page, and our files in LiteRT.js, in headless Chromium against eager PyTorch."""

import functools
import http.server
import io
import runpy
import threading

import pytest
import torch
from PIL import Image
from torch import nn

import torch2tfl
from support.converting import Function, snr
from support.pictures import classifier, converted, normalised, picture
from support.runtimes import ROOT, browser_page, installed

EXAMPLE = ROOT / "examples" / "browser"
WEBGPU = ("--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader")
# In the loaded page, whose import map and runtime it shares: the outputs of each call of another file.
CALLS = """async ([file, calls]) => {
  const { loadAndCompile, Tensor } = await import("@litertjs/core");
  const model = await loadAndCompile(file, { accelerator: "wasm" }), answers = [];
  const arrays = { "torch.float32": Float32Array, "torch.int32": Int32Array, "torch.uint8": Uint8Array };
  for (const call of calls) {
    const outputs = await model.run(call.map(([data, dtype, shape]) => new Tensor(arrays[dtype].from(data), shape)));
    answers.push(await Promise.all(outputs.map(async (y) => [...(await y.data())])));
  }
  return answers;
}"""


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A copy of the example, served on loopback: its folder and its address."""
    installed(EXAMPLE / "node_modules" / "@litertjs" / "core", "LiteRT.js")
    folder = tmp_path_factory.mktemp("site")
    for name in ("index.html", "node_modules"):
        (folder / name).symlink_to(EXAMPLE / name)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Quiet, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield folder, f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture(scope="module")
def cnn(site):
    torch.manual_seed(0)
    module, args = runpy.run_path(str(ROOT / "models" / "cnn.py"))["get_model"]()
    torch2tfl.convert(module.eval(), args, verify=False).save(site[0] / "model.tflite")
    return module


def opened(page, address):
    page.set_default_timeout(120_000)
    page.goto(address)
    page.get_by_role("status").filter(has_not_text="Loading").wait_for()
    return page.get_by_role("status").inner_text()


def choose(page, content):
    page.get_by_label("Image").set_input_files({"name": "image.png", "mimeType": "image/png", "buffer": content})


def listed(page):
    rows = (text.rpartition(": ") for text in page.get_by_role("listitem").all_inner_texts())
    return {label: float(score) for label, _, score in rows}


@pytest.mark.parametrize("accelerator", ["wasm", "webgpu"])
def test_the_page_scores_an_image(site, cnn, accelerator):
    ramp = torch.linspace(0, 1, 64)
    pixels = (torch.stack([ramp.expand(64, 64), ramp.outer(ramp).T.sqrt(), torch.rand(64, 64)], 2) * 255).byte()
    Image.fromarray(pixels.numpy()).save(png := io.BytesIO(), "PNG")
    with torch.no_grad():
        want = cnn(pixels.permute(2, 0, 1)[None] / 255)[0]
    with browser_page(*WEBGPU * (accelerator == "webgpu")) as page:
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        assert opened(page, f"{site[1]}?accelerator={accelerator}").startswith(f"Ready, on {accelerator}")
        choose(page, png.getvalue())
        page.get_by_text(f"Class {int(want.argmax())} scores highest").wait_for()
        best = {f"Class {number}": score for score, number in zip(*(x.tolist() for x in want.topk(5)), strict=True)}
        assert listed(page) == pytest.approx(best, abs=2e-4)
        choose(page, b"no image")
        page.get_by_text("Failed: ").wait_for()
        assert not page.get_by_role("listitem").count()
    assert all(url.startswith(site[1]) for url in requests)


def test_the_page_shows_the_files_own_labels(site):
    module, labels = classifier(), ["<b>sky</b>", "rush hour", "crème"]
    content, want = bytes(converted(module, labels=labels)), module(normalised(picture()))[0].softmax(0)
    Image.fromarray(picture()).save(png := io.BytesIO(), "PNG")
    with browser_page() as page:
        page.route("**/model.tflite", lambda route: route.fulfill(body=content))
        opened(page, site[1])
        choose(page, png.getvalue())
        page.get_by_text(f"{labels[want.argmax()]} scores highest").wait_for()
        assert listed(page) == pytest.approx(dict(zip(labels, want.tolist(), strict=True)), abs=2e-4)


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        return self.total.add_(x) * 2


def test_which_files_run(site, cnn):
    from playwright.sync_api import Error

    def run(module, calls, example=None, **options):
        torch2tfl.convert(module.eval(), example or calls[0], verify=False, **options).save(site[0] / "other.tflite")
        listed = [[(x.flatten().tolist(), str(x.dtype), list(x.shape)) for x in call] for call in calls]
        answers = page.evaluate(CALLS, [f"other.tflite?{next(versions)}", listed])
        with torch.no_grad():
            return torch.tensor(answers).flatten(), torch.cat([module(*call).flatten() for call in calls])

    versions, table = iter(range(99)), nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 32), nn.GELU())
    ids = [(torch.randint(50, (2, 7), dtype=torch.int32),) for _ in range(8)]
    with browser_page() as page:
        opened(page, site[1])
        for mode, least in {None: 100, "fp16": 60, "dynamic-int8": 35, "dynamic-int4": 15, "int8": 25}.items():
            assert snr(*run(table, ids, quantize=mode, calibration=ids if mode == "int8" else None)) > least, mode
        torch.testing.assert_close(*run(Total(), [(torch.randn(3),) for _ in range(3)]))
        with pytest.raises(Error, match="INT64"):
            run(table, ids[:1], (ids[0][0].long(),))
        with pytest.raises(Error, match="BOOL"):
            run(Function(lambda x: x > 0), [(torch.randn(3),)])
