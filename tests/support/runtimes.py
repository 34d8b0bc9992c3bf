"""Finding the runtimes that `make runtimes` installs. A test that lacks one skips, or with REQUIRE_RUNTIMES fails."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def installed(path, what):
    if not (path and Path(path).exists()):
        (pytest.fail if os.environ.get("REQUIRE_RUNTIMES") else pytest.skip)(f"needs {what}: run `make runtimes`")
    return str(path)


def program(environment, name="python"):
    """From an environment of its own: "old" (tflite-runtime 2.14), "micro", "vela", "lm" or "mediapipe"."""
    return installed(ROOT / "build" / "runtimes" / environment / "bin" / name, f"the {environment} runtime")


def vulkan_driver():
    """SwiftShader, which lets the GPU accelerator run without a GPU."""
    return installed(os.environ.get("VK_ICD_FILENAMES", "/usr/lib/chromium/vk_swiftshader_icd.json"), "SwiftShader")


@contextlib.contextmanager
def browser_page(*flags):
    path = installed(os.environ.get("CHROMIUM") or shutil.which("chromium"), "Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=flags) as browser:
        yield browser.new_page()
