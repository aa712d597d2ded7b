"""Runs a kernel for any instruction set: natively, with its intrinsics simulated, or under qemu."""

import dataclasses
import platform
import shutil
import subprocess
import tempfile
import zlib
from functools import cache, partial
from pathlib import Path

import pytest
import torch

from qcompile.kernels.cpp import launch, source
from qcompile.kernels.cpp.isa import AVX2, AVX_VNNI, NEON_DOT, runs_here

IS_X86 = platform.machine() == "x86_64"
CROSS_COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"

_SCALARS = (str(Path(__file__).with_name("x86_in_scalars.h")),)
# A precompiled header is found by its name and flags, whatever it holds now.
_REVISION = f"-DREVISION={zlib.crc32(Path(*_SCALARS).read_bytes())}"
_PROGRAMS = tempfile.TemporaryDirectory()

# A tensor is an argument that names a file, which is mapped so that the kernel's stores reach it.
_MAIN = """
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>
void* mapped(const char* path) {
  const int file = open(path, O_RDWR);
  return mmap(0, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
}
int main(int, char** arguments) { kernel(%s); }
"""


def kernel_for(spec, isa, source=source):
    """`source` is the module that renders the spec."""
    if runs_here(isa):
        return launch.build(source.render(spec, isa), source.parameters(spec), isa)()
    if isa is NEON_DOT:
        if not (shutil.which(CROSS_COMPILER) and shutil.which(EMULATOR)):
            pytest.skip("needs Debian's g++-aarch64-linux-gnu and qemu-user")
        types = tuple(type for type, _ in source.parameters(spec))
        return partial(_emulate, _cross_compiled(source.render(spec, isa), types))
    if not runs_here(AVX2):
        pytest.skip("needs a CPU with AVX2 to simulate the rest")
    flags = (*AVX2.flags, "-DSIMULATES_ONLY_AVX_VNNI") if isa is AVX_VNNI else ("-Wno-psabi",)
    # Optimizing vectors that the CPU lacks takes the compiler far longer than it saves.
    simulated = dataclasses.replace(isa, flags=(*flags, "-O1", _REVISION), system_headers=_SCALARS)
    return launch.build(source.render(spec, simulated), source.parameters(spec), simulated)()


@cache
def _cross_compiled(code, types):
    reads = [
        f"{'mapped' if type.endswith('*') else 'atol'}(arguments[{i}])" for i, type in enumerate(types, 1)
    ]
    program = Path(tempfile.mkdtemp(dir=_PROGRAMS.name)) / "kernel"
    flags = ["-O2", "-std=c++17", "-static", "-fopenmp", *NEON_DOT.flags, *launch.FLAGS]
    command = [CROSS_COMPILER, *flags, "-xc++", "-", "-o", program]
    subprocess.run(command, input=code + _MAIN % ", ".join(reads), text=True, check=True)
    return program


def _bytes_from(tensor):
    """All its storage from its first value on, whatever its strides."""
    storage = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    return storage[tensor.storage_offset() * tensor.itemsize :].numpy()


def _emulate(program, *arguments):
    tensors = [_bytes_from(value) for value in arguments if torch.is_tensor(value)]
    files = [program.with_name(str(index)) for index in range(len(tensors))]
    for tensor, file in zip(tensors, files, strict=True):
        file.write_bytes(tensor.tobytes())
    subprocess.run([EMULATOR, "-cpu", "max", program, *files, *map(str, arguments[len(files) :])], check=True)
    for tensor, file in zip(tensors, files, strict=True):
        tensor.data[:] = file.read_bytes()
