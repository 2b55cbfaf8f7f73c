"""PTX text to kernels: parameters, registers, labels and instructions."""

import itertools
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from .errors import UnmodelledError

DEBUG_INFO = re.compile(r"\.loc\s.*|\.file\s(?s:.*)")
ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*\((.*?)\)([^{]*)(\{.*?\n\})\s*(?=\.\w+ \.|\Z)", re.DOTALL)
PARAMETER = re.compile(r"\.param\s[^,]*?\.[a-z](\d+)\s[^,]*?([\w$]+)(?:\[(\d+)\])?\s*(?:,|\Z)")
STATEMENT = re.compile(r"\s*([{}]|[\w$]+:(?!:)|[^;]+;)")
DECLARATION = re.compile(r"\.reg\s*(?:\.v([24])\s*)?\.(\w+)\s+(.*);")
INSTRUCTION = re.compile(r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*);", re.DOTALL)
OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s]+")
NAME = re.compile(r"(?<![\w.])[%$a-zA-Z_][\w$]*")


class Address(NamedTuple):
    """`[base+offset]`, or a tensor map's `[base, {coordinates}]`."""

    base: str
    offset: int = 0
    coordinates: tuple[str, ...] = ()


Operand = str | tuple[str, ...] | Address


class Instruction(NamedTuple):
    opcode: str
    operands: list[Operand]
    guard: str | None
    guard_is_negated: bool
    text: str

    @property
    def words(self) -> list[str]:
        return self.opcode.split(".")


@dataclass
class Kernel:
    """Names that an inner `{ }` block declares end in `#` and the block's number."""

    parameters: dict[str, int]  # their sizes in bytes
    dynamic_shared: list[str]  # the names of its start
    registers: dict[str, str] = field(default_factory=dict)  # their types
    labels: dict[str, int] = field(default_factory=dict)
    instructions: list[Instruction] = field(default_factory=list)


def parse(ptx: str) -> dict[str, Kernel]:
    ptx = DEBUG_INFO.sub("", re.sub(r"//.*", "", ptx))
    shared = re.findall(r"\.extern \.shared .*?([\w$]+)\[\]", ptx)
    kernels = {}
    for name, parameters, _, body in ENTRY.findall(ptx):
        declared = PARAMETER.findall(parameters)
        sizes = {name: int(bits) // 8 * int(count or 1) for bits, name, count in declared}
        kernels[name] = Kernel(sizes, shared)
        _read_body(kernels[name], STATEMENT.findall(body)[1:-1])
    return kernels


def _read_body(kernel: Kernel, statements: list[str]) -> None:
    blocks, scopes, pending, vectors = itertools.count(), [({}, "")], [], {}
    for statement in statements:
        names, suffix = scopes[-1]
        if statement == "{":
            scopes.append(({}, f"#{next(blocks)}"))
        elif statement == "}":
            scopes.pop()
        elif statement.endswith(":"):
            names[statement[:-1]] = statement[:-1] + suffix
            kernel.labels[statement[:-1] + suffix] = len(pending)
        elif statement.startswith(".reg"):
            length, kind, listed = DECLARATION.fullmatch(statement).groups()
            for name in _declared(listed):
                names[name] = whole = name + suffix
                if length:
                    vectors[whole] = tuple(f"{whole}.{part}" for part in "xyzw"[: int(length)])
                kernel.registers.update(dict.fromkeys(vectors.get(whole, [whole]), kind))
        elif not statement.startswith("."):
            pending.append((statement, [names for names, _ in scopes[:0:-1]]))
        elif not statement.startswith(".pragma"):
            raise UnmodelledError(f"unknown directive: {statement}")
    # A branch may name a label that its block declares further down.
    kernel.instructions = [_instruction(*entry, vectors) for entry in pending]


def _declared(listed: str) -> list[str]:
    if numbered := re.fullmatch(r"(\S+)<(\d+)>", listed):
        return [f"{numbered[1]}{i}" for i in range(int(numbered[2]))]
    return OPERAND.findall(listed)


def _instruction(statement: str, scopes: list[dict[str, str]], vectors: dict) -> Instruction:
    def scoped(name: re.Match) -> str:
        return next((names[name[0]] for names in scopes if name[0] in names), name[0])

    negation, guard, opcode, operands = INSTRUCTION.fullmatch(statement).groups()
    if scopes:
        guard, operands = guard and NAME.sub(scoped, guard), NAME.sub(scoped, operands)
    parsed = [vectors.get(text) or _operand(text) for text in OPERAND.findall(operands)]
    return Instruction(opcode, parsed, guard, bool(negation), " ".join(statement.split()))


def _operand(text: str) -> Operand:
    if text[0] == "{":
        return tuple(OPERAND.findall(text[1:-1]))
    if text[0] == "[":
        first, *coordinates = re.findall(r"[^,{}]+", re.sub(r"\s", "", text[1:-1]))
        base, _, offset = first.partition("+")
        return Address(base, int(offset or "0", 0), tuple(coordinates))
    return text
