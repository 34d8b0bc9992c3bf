"""C arrays, compiled and compared with the file."""

import shutil
import subprocess

import pytest
import torch

import torch2tfl
from support.runtimes import installed
from torch2tfl.fileformat.c_array import identifier, write_c_array

NAMES = ["keywords", "class", "3d-net", "__x__y", "größe", "模型", "a */ b\n#error \\", "NULL", "", "main"]
DUMP = """
#include <cstdint>
#include <cstdio>
#include <type_traits>
template <class T> int dump(T* data, unsigned length) {
  static_assert(std::is_const<T>::value, "it must stay in flash");
  return std::fwrite(data, 1, length, stdout) != length || reinterpret_cast<std::uintptr_t>(data) % 16;
}
"""


def output_of(folder, main, *sources, standard="c++17"):
    (folder / "program.cc").write_text(DUMP + main)
    flags = [f"-std={standard}", "-Wall", "-Wextra", "-pedantic", "-Werror"]
    subprocess.run([installed(shutil.which("g++"), "g++"), *flags, "program.cc", *sources], cwd=folder, check=True)
    return subprocess.run([folder / "a.out"], capture_output=True, check=True).stdout


@pytest.fixture(scope="module")
def model():
    return torch2tfl.convert(torch.nn.Linear(200, 100).eval(), (torch.randn(1, 200),), verify=False)  # over a chunk


def test_a_source_file_links(model, tmp_path):
    model.save(tmp_path / "net.cc")
    main = """extern const unsigned char net_tflite[];
        extern const unsigned int net_tflite_len;
        int main() { return dump(net_tflite, net_tflite_len); }"""
    assert output_of(tmp_path, main, "net.cc", standard="c++11") == bytes(model)


def test_a_header_gives_one_array_however_often_it_is_included(model, tmp_path):
    model.save(tmp_path / "net.h")
    (tmp_path / "other.cc").write_text('#include "net.h"\nconst void* other() { return net_tflite; }')
    main = """#include "net.h"
        #include "net.h"
        const void* other();
        int main() { return dump(net_tflite, net_tflite_len) || other() != net_tflite; }"""
    assert output_of(tmp_path, main, "other.cc") == bytes(model)


def test_any_file_name_gives_an_identifier(tmp_path):
    main, calls, contents = "", [], [bytes(range(255 - 3 * i, 256)) for i in range(len(NAMES))]
    for i, (name, content) in enumerate(zip(NAMES, contents, strict=True)):
        (tmp_path / "model").write_bytes(content)
        write_c_array(tmp_path / "model", tmp_path / f"{i}.h", tmp_path / f"{name.replace('/', '')}_.h")
        main += f'namespace n{i} {{\n#include "{i}.h"\n}}\n'
        calls.append(f"dump(n{i}::{identifier(name)}, n{i}::{identifier(name)}_len)")
    assert output_of(tmp_path, main + f"int main() {{ return {' || '.join(calls)}; }}") == b"".join(contents)
    assert list(map(identifier, NAMES[:4])) == ["keywords_tflite", "class_tflite", "model_3d_net_tflite", "x_y_tflite"]
