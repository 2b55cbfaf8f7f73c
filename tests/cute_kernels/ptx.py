"""Following values through a kernel's PTX."""

import re
from collections import defaultdict
from typing import NamedTuple

REGISTER = r"%\w+"
OPERAND = r"\[[^\]]*\]|\{[^}]*\}|[^,\s]+"
INSTRUCTION = r"^\s*(?:@!?%?\w+\s+)?([a-z][\w.:]*)\s*([^;\n]*);"


class Instruction(NamedTuple):
    opcode: str
    operands: list[str]

    @property
    def name(self):
        return self.opcode.split(".")[0]


class Kernel:
    """A module's one kernel that uses TMEM. A register may be assigned in several places."""

    def __init__(self, ptx):
        (text,) = (entry for entry in ptx.split(".entry ") if "tcgen05." in entry)
        self.threads = int(re.search(r"\.reqntid (\d+)", text)[1])
        self.instructions = [
            Instruction(opcode, re.findall(OPERAND, operands))
            for opcode, operands in re.findall(INSTRUCTION, text, re.MULTILINE)
        ]
        self.assignments = defaultdict(list)
        for instruction in self.instructions:
            target = next(iter(instruction.operands), "[]")
            if not target.startswith("[") and not instruction.opcode.startswith("tcgen05.dealloc"):
                for register in re.findall(REGISTER, target):
                    self.assignments[register].append(instruction)

    def find(self, prefix):
        return [i for i in self.instructions if i.opcode.startswith(prefix)]

    def resolve(self, operand):
        """An address or value as (register or None, constant), through moves and constant sums."""
        first, _, offset = operand.strip("[]").partition("+")
        offset = int(offset or 0)
        if re.fullmatch(r"-?\d+", first):
            return None, int(first) + offset
        match self.assignments[first]:
            case [Instruction(operands=[_, source]) as move] if move.name == "mov":
                register, constant = self.resolve(source)
                return register, constant + offset
            case [Instruction(operands=[_, x, y]) as add] if add.name == "add" and y.isdigit():
                register, constant = self.resolve(x)
                return register, constant + int(y) + offset
        return first, offset

    def constant(self, operand):
        register, value = self.resolve(operand)
        assert register is None, f"{operand} is not a constant"
        return value


def tmem_faults(kernel):
    """The instructions whose TMEM address does not come from the allocation, by opcode."""
    (alloc,) = kernel.find("tcgen05.alloc")
    mailbox = kernel.resolve(alloc.operands[0])
    later = kernel.instructions[kernel.instructions.index(alloc) :]
    bases = {
        load.operands[0]
        for load in later
        if load.opcode.startswith("ld.shared") and kernel.resolve(load.operands[1]) == mailbox
    }

    def is_base_plus_offset(register, path=()):
        """On every path, the value is the base, once, plus something else."""
        if register in bases or register in path:  # a loop may step an address
            return True

        def keeps_base(assignment):
            terms = {"mov": slice(1, 2), "add": slice(1, 3), "mad": slice(3, 4)}
            summands = assignment.operands[terms.get(assignment.name, slice(0))]
            return sum(is_base_plus_offset(x, (*path, register)) for x in summands) == 1

        assignments = kernel.assignments[register]
        return bool(assignments) and all(map(keeps_base, assignments))

    faults = set()
    places = {"tcgen05.mma": 0, "tcgen05.ld": 1, "tcgen05.st": 0, "tcgen05.cp": 0}
    for opcode, position in places.items():
        for access in kernel.find(opcode):
            if not is_base_plus_offset(kernel.resolve(access.operands[position])[0]):
                faults.add(opcode)
    (dealloc,) = kernel.find("tcgen05.dealloc")
    register, offset = kernel.resolve(dealloc.operands[0])
    if register not in bases or offset:
        faults.add("tcgen05.dealloc")
    return faults
