"""What the Triton kernels compile to: registers, spills, shared memory and the main loop. Needs no GPU.

python -m benchmarks.sass [--architectures sm_90 sm_80] [--schemes W4A16 FP8] [--dtype float16] [--opcodes]
"""

import argparse
import math
import re
import subprocess
import tempfile
from collections import Counter
from typing import NamedTuple

import torch
import triton

from qcompile.epilogue import call, product
from qcompile.gemm import GemmSpec, Output
from qcompile.kernels.triton import launch, offline
from qcompile.kernels.triton.codegen import Kernel
from qcompile.kernels.triton.devices import EMULATED, Gpu
from qcompile.schemes import HEAD, InputFormat, Scheme, WeightFormat

SCHEMES = {
    "W4A16": Scheme(WeightFormat("int4", 64, symmetric=False)),
    "W4A16-scaled": Scheme(WeightFormat("int4", 64, symmetric=False, column_scaled=True)),
    "W4A16-hqq": Scheme(WeightFormat("int4", 64, symmetric=False, offsets=True)),
    "W4A16-g32": Scheme(WeightFormat("int4", 32, symmetric=False)),
    "W4A16-g128": Scheme(WeightFormat("int4", 128, symmetric=False)),
    "W8A16": Scheme(WeightFormat("int8")),
    "FP8-A16": Scheme(WeightFormat("fp8")),
    "W8A8": Scheme(WeightFormat("int8"), InputFormat("int8", 128)),
    "W8A8-token": Scheme(WeightFormat("int8"), InputFormat("int8")),
    "W4A8": Scheme(WeightFormat("int4", 64, symmetric=False), InputFormat("int8", 128)),
    "W4A8-fp8": Scheme(WeightFormat("int4", 64, symmetric=False), InputFormat("fp8")),
    "FP8": Scheme(WeightFormat("fp8"), InputFormat("fp8")),
    "FP8-static": Scheme(WeightFormat("fp8", "tensor"), InputFormat("fp8", "tensor")),
    "head": HEAD,
}


class Assembly(NamedTuple):
    registers: int
    spilled_bytes: int
    shared_bytes: int
    loop: Counter[str]
    """The opcodes of the innermost loop that uses the tensor cores."""
    races: list[str]
    """Its instructions that write a register which a wgmma may still be reading."""

    def opcodes(self, pattern: str) -> int:
        return sum(count for opcode, count in self.loop.items() if re.search(pattern, opcode))

    def instructions_per_weight(self, rows: int) -> float:
        """Counts weights from the multiplications with `rows` input rows, so unrolling cannot mislead it."""
        products = sum(count * _products_per_thread(opcode) for opcode, count in self.loop.items())
        return self.loop.total() / (products / rows)


def disassemble(kernel: Kernel, gpu: Gpu) -> Assembly:
    compiled = offline.compile_for(kernel, gpu)
    tools = triton.knobs.nvidia
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage, listing = (
            subprocess.run([*command, cubin.name], capture_output=True, text=True, check=True).stdout
            for command in ([tools.cuobjdump.path, "-res-usage"], [tools.nvdisasm.path, "-c"])
        )
    resources = dict(re.findall(r"(REG|STACK):(\d+)", usage))
    loop = _main_loop(listing)
    opcodes = Counter(instruction.split()[0] for instruction in loop)
    return Assembly(
        int(resources["REG"]), int(resources["STACK"]), compiled.metadata.shared, opcodes, races(loop)
    )


def _main_loop(listing: str) -> list[str]:
    instructions: list[str] = []
    labels: dict[str, int] = {}
    loops = []
    for line in listing.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(instructions)
        elif instruction := re.match(r"\s+/\*[0-9a-f]+\*/\s+(?:@\S+ )?([^;]+)", line):
            instructions.append(instruction[1].strip())
            destination = re.search(r"BRA.*(\.L_x_\d+)", line)
            if destination and destination[1] in labels:
                loops.append(instructions[labels[destination[1]] :])
    # A wait for TMA retries after the kernel's end, and its jump back is no loop.
    if loops := [loop for loop in loops if "MMA" in "".join(loop) and "EXIT" not in loop]:
        return min(loops, key=len)
    # ptxas unrolls some short loops altogether, and mixes the epilogue into their last turns.
    places = [index for index, instruction in enumerate(instructions) if "MMA" in instruction.split()[0]]
    return instructions[places[0] : places[len(places) // 2]] if places else []


def races(loop: list[str]) -> list[str]:
    """Follows two turns, and keeps the left operands of each group of wgmmas until a wait retires it."""
    groups: list[set[int]] = [set()]
    found = []
    for instruction in loop * 2:
        opcode = instruction.split()[0]
        if "GMMA" in opcode:
            if left := re.match(r"\S+ R\d+, R(\d+)", instruction):
                groups[-1].update(range(int(left[1]), int(left[1]) + 4))
            groups += [set()] if "gsb0" in instruction else []
        elif wait := re.match(r"WARPGROUP\.DEPBAR\.LE gsb0, (\w+)", instruction):
            groups = groups[-1 - int(wait[1], 16) :]
        elif written := re.match(r"\S+ (?:P\w+, )?R(\d+)", instruction):
            count = (
                4 if re.search(r"\.(128|4)$", opcode) else 2 if re.search(r"\.(64|2|WIDE)\b", opcode) else 1
            )
            if any(int(written[1]) + offset in group for group in groups for offset in range(count)):
                found.append(instruction)
    return found


def _products_per_thread(opcode: str) -> float:
    if shape := re.search(r"GMMA\.(\d+)x(\d+)x(\d+)", opcode):
        return math.prod(map(int, shape.groups())) / 128
    if shape := re.match(r"[HIQ]MMA\.(16)(8)(\d+)", opcode):
        return math.prod(map(int, shape.groups())) / 32
    return 0


def main_loop(plan: launch.Plan) -> Kernel:
    return next(kernel for kernel in plan.kernels if kernel.name.startswith("gemm"))


def layer(
    scheme: Scheme, k: int, widths: tuple[int, ...], dtype: torch.dtype, gated: bool = False
) -> GemmSpec:
    """Sibling projections, or a SwiGLU pair."""
    outputs = tuple(Output((index,), product(index), dtype) for index in range(len(widths)))
    if gated:
        outputs = (Output((0, 1), call("mul", call("silu", product(0)), product(1)), dtype),)
    return GemmSpec(scheme, k, widths, dtype, (), outputs)


def mlp_layer(scheme: Scheme, dtype: torch.dtype, gated: bool = False) -> GemmSpec:
    """Llama-3.1-8B's down projection, or its gate and up projections."""
    k, widths = (4096, (14336, 14336)) if gated else (14336, (4096,))
    return layer(scheme, k, widths, dtype, gated)


def runs_on(scheme: Scheme, gpu: Gpu) -> bool:
    return gpu.has_fp8 or all(format is None or format.dtype != "fp8" for format in scheme)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architectures", nargs="+", choices=EMULATED, default=["sm_90"])
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--gated", action="store_true", help="a SwiGLU pair in place of a down projection")
    parser.add_argument("--opcodes", action="store_true", help="list each main loop's instructions")
    arguments = parser.parse_args()

    print(f"Triton {triton.__version__}, {arguments.dtype}\n")
    print("| GPU | Scheme | M up to | Tile, splits | Registers | Spilled | Shared KiB | MMA | Per weight |")
    print("|---" * 9 + "|")
    for gpu in map(EMULATED.__getitem__, arguments.architectures):
        for name in arguments.schemes:
            if not runs_on(SCHEMES[name], gpu) or (arguments.gated and SCHEMES[name].weights.centred):
                continue
            spec = mlp_layer(SCHEMES[name], getattr(torch, arguments.dtype), arguments.gated)
            for plan in launch.all_plans(spec, gpu):
                most_rows, tile = plan.family
                code = disassemble(main_loop(plan), gpu)
                rows = tile.block_m * tile.folds * plan.arithmetic.terms
                units = "/".join(sorted({opcode.split(".")[0] for opcode in code.loop if "MMA" in opcode}))
                print(
                    f"| {gpu.architecture} | {name} | {most_rows or 'any'} "
                    f"| {tile.block_m} x {tile.block_n}, {tile.splits} | {code.registers} "
                    f"| {code.spilled_bytes} | {code.shared_bytes / 1024:.0f} | {units} "
                    f"| {code.instructions_per_weight(rows):.2f} |",
                    flush=True,
                )
                if arguments.opcodes:
                    print("   ", *(f"{count} {opcode}," for opcode, count in code.loop.most_common()))


if __name__ == "__main__":
    main()
