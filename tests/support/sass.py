"""Finds a race in Hopper's machine code, which a run shows only now and then.

A wgmma may read its left operand from registers at any time until a wait covers it.
"""

import re
import subprocess
import tempfile

from triton import knobs

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w )?([^;]*);")
_LEFT_OPERAND = re.compile(r"\wGMMA\S* R\d+, R(\d+)")
_DESTINATION = re.compile(r"(\S+) (?:P\w+, )?R(\d+)\b")
_WRITE_NO_REGISTER = ("BAR", "FSETP", "ISETP", "RED", "WARPSYNC")


def disassemble(cubin):
    """Returns the SASS of a compiled kernel."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [knobs.nvidia.cuobjdump.path, "-sass", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def overwritten_operands(sass):
    """Returns the instructions that write to an operand of a wgmma that may still be running."""
    committed = []  # the operands of each group of wgmmas, oldest first
    uncommitted = set()
    found = set()
    for instruction in _with_each_loop_twice(sass):
        if "GMMA" in instruction:
            operand = _LEFT_OPERAND.match(instruction)
            if operand:
                uncommitted |= _registers(int(operand[1]), 4)
            if "gsb0" in instruction:
                committed.append(uncommitted)
                uncommitted = set()
        elif instruction.startswith("WARPGROUP.DEPBAR"):
            num_pending = int(instruction.split()[-1], 16)
            committed = committed[-num_pending:] if num_pending else []
        elif _written(instruction) & uncommitted.union(*committed):
            found.add(instruction)
    return sorted(found)


def _with_each_loop_twice(sass):
    """Yields the instructions in order, and follows each backward branch once."""
    code = [(int(address, 16), text.strip()) for address, text in _INSTRUCTION.findall(sass)]
    index_of = {address: index for index, (address, _) in enumerate(code)}
    followed = set()
    index = 0
    while index < len(code):
        address, instruction = code[index]
        yield instruction
        index += 1
        if instruction.startswith("BRA ") and address not in followed:
            followed.add(address)
            index = min(index, index_of[int(instruction.split()[-1], 16)])


def _written(instruction):
    """Returns the registers that an instruction writes."""
    destination = _DESTINATION.match(instruction)
    if not destination or instruction.startswith(_WRITE_NO_REGISTER):
        return set()
    suffixes = set(destination[1].split("."))
    count = 4 if suffixes & {"128", "4"} else 2 if suffixes & {"64", "2", "WIDE", "CS2R"} else 1
    return _registers(int(destination[2]), count)


def _registers(first, count):
    return set(range(first, first + count))
