"""Reads the machine code of the stress kernels, to see that each hot loop is what it claims."""

import contextlib
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from gpunb.cuda.compiler import CUPY_FLAGS, compile_for
from gpunb.experiments.interference.gpu.stress import SOURCE

_UNROLLED = 32
_INSTRUCTION = re.compile(r"\s*/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)(.*);")
_MEMORY = re.compile(r"(LD|ST)[GLS]?(\.|$)")


@dataclass(frozen=True)
class Claim:
    """What a kernel's hot loop must consist of. It may not access memory in any other way."""

    opcodes: dict[str, int]  # a pattern, and how often it occurs
    chains: int = 0  # independent chains of arithmetic, which must make up most of the loop


def _chains(opcode: str, count: int) -> Claim:
    return Claim({opcode: _UNROLLED * count}, count)


_MULTIPLIES = {"fp32": "FMUL(.FTZ)?", "fp64": "DMUL", "int32": "IMAD"}
# A load that L1 may serve is STRONG.SM or STRONG.CTA. One that passes it by is STRONG.GPU.
CLAIMS = {
    **{
        f"multiply_{kind}_{count}": _chains(opcode, count)
        for kind, opcode in _MULTIPLIES.items()
        for count in (1, 2, 3, 4)
    },
    "fma_fp32_4": _chains("FFMA(.FTZ)?", 4),
    "tensor": _chains("HMMA.1688.F32", 4),
    "sleep": Claim({"NANOSLEEP(.WARP)?": 1, "LDG.E.STRONG.SYS": 1}),
    "copy_words": Claim({"LDG.E.STRONG.GPU": 1, "STG.E.STRONG.GPU": 1}),
    "copy_wide": Claim({"LDG.E.128.STRONG.GPU": 4, "STG.E.128.STRONG.GPU": 4}),
    "reread": Claim({"LDG.E.128.STRONG.(SM|CTA)": 4}),
}

Instruction = tuple[str, str]  # opcode, operands


def find_disassembler() -> str | None:
    """The path of nvdisasm, or None if it is not installed."""
    with contextlib.suppress(ImportError):
        from cuda.pathfinder import find_nvidia_binary_utility

        if found := find_nvidia_binary_utility("nvdisasm"):
            return str(found)
    return shutil.which("nvdisasm")


def disassemble(architecture: int, source: Path = SOURCE) -> str | None:
    """The machine code of the stress kernels for an architecture such as 90, as text.

    It is None where nvdisasm is missing, or too old for this compiler's output.
    """
    if not (program := find_disassembler()):
        return None
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "stress.cubin")
        cubin.write_bytes(compile_for(architecture, source, flags=CUPY_FLAGS))
        done = subprocess.run([program, "--print-code", cubin], capture_output=True, text=True)
    return None if done.returncode else done.stdout


def check_claims(listing: str) -> pd.DataFrame:
    """Check each stress kernel's hot loop in the text that `disassemble` gives.

    The table has a row for each kernel, with the loop that comes nearest to its claim. `as_claimed`
    says whether its instructions, independent chains and accesses to memory are the intended ones.
    """
    parts = re.split(r"^\.text\.(\w+):$", listing, flags=re.MULTILINE)
    bodies = dict(zip(parts[1::2], parts[2::2], strict=True))
    rows = []
    for name, claim in CLAIMS.items():
        body = bodies.get(name, "")
        loop = max(
            _innermost_loops(body),
            key=lambda loop: (_holds(claim, loop), len(loop)),
            default=list[Instruction](),
        )
        counts = Counter(opcode for opcode, _ in loop).most_common()
        spills = bool(re.search(r"\b(STL|LDL)\b", body))
        rows.append(
            {
                "kernel": name,
                "instructions": len(loop),
                "loop": ", ".join(f"{count} {opcode}" for opcode, count in counts),
                "as_claimed": _holds(claim, loop) and not spills,
            }
        )
    return pd.DataFrame(rows)


def _innermost_loops(body: str) -> list[list[Instruction]]:
    code: list[Instruction] = []
    labels, loops, last_end = {}, [], 0
    for line in body.splitlines():
        if label := re.fullmatch(r"(\.L_\w+):", line.strip()):
            labels[label[1]] = len(code)
        elif parsed := _INSTRUCTION.match(line):
            code.append((parsed[1], parsed[2].strip()))
            target = re.search(r"\.L_\w+", parsed[2])
            if parsed[1].startswith("BRA") and target and target[0] in labels:
                if labels[target[0]] >= last_end:
                    loops.append(code[labels[target[0]] :])
                last_end = len(code)
    return loops


def _holds(claim: Claim, loop: list[Instruction]) -> bool:
    found = {
        pattern: [step for step in loop if re.fullmatch(pattern, step[0])]
        for pattern in claim.opcodes
    }
    claimed = [step for steps in found.values() for step in steps]
    if {pattern: len(steps) for pattern, steps in found.items()} != claim.opcodes:
        return False
    if any(_MEMORY.match(step[0]) for step in loop if step not in claimed):
        return False
    if not claim.chains:
        return True
    working = [step for step in loop if step[0] != "NOP"]
    return len(claimed) >= 0.85 * len(working) and _count_chains(claimed) == claim.chains


def _count_chains(steps: list[Instruction]) -> int:
    """How many of the instructions could be in flight at once: their number over their depth."""
    depth: dict[str, int] = {}
    for _, operands in steps:
        written, *read = re.findall(r"\bR\d+", operands)
        depth[written] = 1 + max((depth.get(register, 0) for register in read), default=0)
    return round(len(steps) / max(depth.values()))
