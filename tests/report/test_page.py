"""The page that --report writes, as a real browser shows it."""

import json
import math
from pathlib import Path

import pytest
from click.testing import CliRunner
from PIL import Image

from support.model_files import folder, write  # noqa: F401
from support.pictures import picture
from support.runtimes import browser_page
from torch2tfl.cli import main
from torch2tfl.errors import Problem
from torch2tfl.report.page import write_page
from torch2tfl.results import LayerReport, Outcome, Report, Verdict

HOSTILE = "</title></style></svg><img src=x onerror=\"document_body='hit'\"><script>alert(1)</script>&amp;'"
NET = f"""
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(32, 128), nn.Linear(64, 16)
        self.add_module({HOSTILE!r}, nn.Linear(128, 64))

    def forward(self, x):
        x = getattr(self, {HOSTILE!r})(self.first(x).tanh())
        x = x.cumsum(1).flip(1)  # <b>bold</b>
        return {{{HOSTILE!r}: self.last(x)}}

def get_calibration():
    return [(torch.randn(8, 32),) for _ in range(4)]

def get_model():
    net = Net()
    getattr(net, {HOSTILE!r}).weight.data *= FACTOR
    return net, (torch.randn(8, 32),)
"""


def run(*words, status=0):
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout


@pytest.fixture(scope="module")
def browser():
    with browser_page() as page:
        yield page


def opened(browser, name="page.html", pictures=0):
    """The page's text with everything unfolded. It must have fetched nothing, and made no element from a name."""
    requests, address = [], Path(name).resolve().as_uri()
    browser.on("request", lambda request: requests.append(request.url))
    browser.goto(address)
    browser.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
    assert requests == [address] and not browser.locator("script, b").count()
    assert browser.locator("img").count() == pictures
    assert browser.evaluate("document.documentElement.scrollWidth <= innerWidth")
    return browser.inner_text("body")


def test_a_mismatch_with_hostile_names(browser):
    file = "<img src=x>\"'.tflite"
    run("convert", write("FACTOR = 1", NET), file)
    text = run("verify", write("FACTOR = 2", NET, name="<b>.py"), file, "--report", "page.html", status=1)
    assert f"The first divergence is in {HOSTILE}." in text and "<b>.py:" in text
    text = opened(browser)
    assert "does not match" in text and file in text and browser.title() == "<b>.py"
    assert f"{HOSTILE}   <b>.py:" in browser.inner_text("#divergence")
    assert browser.locator("circle.fault").count() == 1 and "not quantized" in text
    assert browser.locator("section", has_text="Size by layer").locator("td").first.inner_text() == HOSTILE
    assert f"{HOSTILE}: " in "".join(browser.locator("rect title").all_text_contents())


def test_what_stayed_float_and_what_targets_reject(browser):
    model = write("FACTOR = 1", NET)
    words = "convert", model, "out.tflite", "--quantize", "int8", "--target", "gpu", "--report", "page.html", "--json"
    result = json.loads(run(*words))
    assert "verified" in opened(browser) and not browser.locator(".fault").count()
    assert browser.locator("rect").count() == len(result["verification"]["layers"]) >= 3
    floats = browser.locator("section", has_text="What stayed float").inner_text()
    assert all(one["operator"] in floats and one["reason"] in floats for one in result["quantization"]["kept"])
    assert "CUMSUM" in floats and "FULLY_CONNECTED" not in floats
    run("convert", model, "out.tflite", "--quantize", "dynamic-int8", "--no-verify", "--report", "page.html")
    assert "not verified" in opened(browser)
    assert "FULLY_CONNECTED" in browser.locator("section", has_text="What each target rejects").inner_text()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_two_thousand_layers_and_source_lines(browser, scheme):
    run("convert", write("FACTOR = 1", NET), "out.tflite")
    layers = [
        LayerReport(f"deep.{i}." + "long" * 50, math.inf if i < 5 else 120 - i / 15, i == 1990) for i in range(2000)
    ]
    verdict = Verdict("mine", "mine", [Problem("CUMSUM", HOSTILE, "a", "net.py", 7, "<b>x</b>")], [], None)
    outcome = Outcome("out.tflite", 1, Report([], 1, [], [], [], layers=layers), [], targets=[verdict])
    write_page(Path("page.html"), "lone \udc80 surrogate", Path("out.tflite"), outcome)
    browser.emulate_media(color_scheme=scheme)
    browser.goto(Path("page.html").resolve().as_uri())
    assert browser.evaluate("document.body.scrollHeight") < 4000
    assert "a   net.py:7   <b>x</b>" in opened(browser)
    figure, mark = (browser.locator(what).bounding_box() for what in ("figure", "text.fault"))
    assert figure["x"] <= mark["x"] and mark["x"] + mark["width"] <= figure["x"] + figure["width"]
    paper = browser.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (paper == "rgb(255, 255, 255)") == (scheme == "light")


@pytest.mark.parametrize(("task", "pictures"), [("image-classification", 3), ("image-segmentation", 6)])
def test_the_samples_that_changed_most(browser, task, pictures):
    head = "nn.AdaptiveAvgPool2d(1), nn.Flatten()" * (task == "image-classification")
    model = write(f"def get_model():\n    return nn.Sequential(nn.Conv2d(3, 2, 1), {head}), (torch.zeros(1, 3, 8, 8),)")
    Path("labels.txt").write_text(f"{HOSTILE}\n<b>{HOSTILE}\n")
    Path("photos").mkdir()
    for seed in range(3):
        Image.fromarray(picture(seed)).save(f'photos/{seed}"><b>&amp;.png')
    words = "--task", task, "--labels", "labels.txt", "--calibration", "photos", "--report", "page.html"
    run("convert", model, "app.tflite", *words)
    text = opened(browser, pictures=pictures)
    assert "The samples that changed most" in text and HOSTILE in text and 'photos/2"><b>&amp;.png' in text
    assert browser.evaluate("[...document.images].every(one => one.naturalWidth == 280)")
