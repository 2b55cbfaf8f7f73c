"""Fragments of a quantised weight, which threads decode for WGMMAs that take A from registers.

`ldmatrix` gives each thread the words that hold its own values of a 16-row fragment, because that
is how a weight is packed. Its scales lie in a ring of their own, on the same barriers.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import cutlass
from cutlass import Int32, cute
from cutlass._mlir.dialects import llvm

from ..call import VECTOR_BYTES
from ..spec import ELEMENT_BYTES, WARP_THREADS, WARPGROUP_THREADS
from .config import Sm90Config
from .decoders import Decoder, Group
from .tiling import DECODED_K, DECODED_PIECES, WGMMA_M

INSTRUCTION_K = 16
WARP_ROWS, MATRIX_ROWS = 16, 8  # a thread has one row of `ldmatrix`'s, and the one 8 below it
FRAGMENT = 4  # registers: those two rows, and then the same 8 further along K
LOAD_BYTES = 2 * VECTOR_BYTES  # of each row, that one `ldmatrix` reads
_BITS = {1: cutlass.Int8, 2: cutlass.Int16, 4: Int32}


@dataclass(frozen=True)
class WeightFragments:
    """One warpgroup's rows."""

    config: cutlass.Constexpr[Sm90Config]
    codes: Int32  # the address that this lane gives `ldmatrix`, for the start of the first stage
    scales: cute.Pointer  # this thread's first
    decoded: cute.Tensor  # registers: (fragment, 64-row slab, instruction)

    @staticmethod
    def create(
        config: Sm90Config, codes: cute.Tensor, scales: cute.Tensor, part: Int32
    ) -> "WeightFragments":
        thread, line = cute.arch.thread_idx()[0] % WARPGROUP_THREADS, config.a_ring.swizzle_bytes
        lane, slabs = thread % WARP_THREADS, config.tiling.consumer_rows // WGMMA_M
        first = part * config.out_block[0] + thread // WARP_THREADS * WARP_ROWS
        offset = (first + lane % WARP_ROWS) * line + lane // WARP_ROWS * VECTOR_BYTES
        # The swizzle moves each 16 bytes by the place of their 128 among eight.
        address = Int32(codes.iterator.toint()) + (offset ^ offset >> 3 & line - VECTOR_BYTES)
        bits = _BITS[ELEMENT_BYTES[config.weight_scale_ring.dtype]]
        instructions = DECODED_PIECES * DECODED_K // INSTRUCTION_K
        return WeightFragments(
            config,
            # The shuffle stops ptxas from deriving it again in every step.
            Int32(cute.arch.shuffle_sync(address, lane)),
            cute.recast_ptr(scales.iterator, dtype=bits) + (first + lane // FRAGMENT),
            cute.make_rmem_tensor((FRAGMENT, slabs, instructions), Int32),
        )

    def pieces(self, stage: Int32) -> Iterator["Piece"]:
        """Those of a stage. Each one's loads start while the one before it is decoded."""
        loads = _Loads(self, stage)
        ks = range(0, self.config.tiling.tile_k, DECODED_K)
        for k in ks:
            for ahead in ks[k // DECODED_K :][:2]:
                loads.start(ahead)
            yield Piece(self, loads, k)

    def fragment(self, slab: int, instruction: int) -> list[Int32]:
        held = instruction % cute.size(self.decoded, [2])
        return [self.decoded[i, slab, held] for i in range(FRAGMENT)]


class _Loads:
    """What a thread has read of one stage. It exists only while the step is being compiled."""

    def __init__(self, fragments: WeightFragments, stage: Int32) -> None:
        config = fragments.config
        assert config.spec.weight is not None
        self.config, self.decoder = config, Decoder(config.spec.weight, config.spec.dtype)
        self.codes = fragments.codes + stage * config.a_ring.tile_bytes
        ring = config.weight_scale_ring
        self.scales = fragments.scales + stage * (ring.rows * ring.cols)
        self.words: dict[tuple[int, int], list[Int32]] = {}
        self.stored: dict[tuple[int, int, int], Int32] = {}
        self.groups: dict[tuple[int, int, int], Group] = {}

    def start(self, k: int) -> None:
        """All that the piece at this place along K needs, unless it has been read."""
        slabs = range(self.config.tiling.consumer_rows // WGMMA_M)
        for slab, at in itertools.product(slabs, range(k, k + DECODED_K, INSTRUCTION_K)):
            if (key := (slab, self._load_at(at))) not in self.words:
                self.words[key] = self._read_words(*key)
            for down in 0, MATRIX_ROWS:
                if (place := (slab, down, self._group_at(at))) not in self.stored:
                    self.stored[place] = self._read_scale(*place)

    def pair(self, slab: int, down: int, k: int) -> Int32:
        """The register for a thread's row, `down` further on, and for 8 of K."""
        fields, place = 16 // self.decoder.weight.bits, (slab, down, self._group_at(k))
        run, field = divmod(k // 8, fields)
        if place not in self.groups:
            self.groups[place] = self.decoder.group(self.stored[place])
        word = self.words[slab, self._load_at(k)][run % 2 * 2 + down // MATRIX_ROWS]
        return self.decoder.pair(word, field, self.groups[place])

    def _load_at(self, k: int) -> int:
        return k * self.decoder.weight.bits // 8 // LOAD_BYTES

    def _group_at(self, k: int) -> int:
        group: int = k * self.config.weight_scale_ring.cols // self.config.tiling.tile_k
        return group

    def _read_words(self, slab: int, load: int) -> list[Int32]:
        """A gated tile has the gate's rows and then the up's, and a consumer a slab of each."""
        ring = self.config.a_ring
        lines, within = divmod(load * LOAD_BYTES, ring.swizzle_bytes)
        row = slab * (ring.rows // 2 if self.config.spec.gated else WGMMA_M) + lines * ring.rows
        words = llvm.inline_asm(
            llvm.StructType.get_literal([Int32.mlir_type] * FRAGMENT),
            [((self.codes ^ within) + row * ring.swizzle_bytes).ir_value()],
            "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];",
            "=r,=r,=r,=r,r",
            has_side_effects=True,
        )
        return [Int32(llvm.extractvalue(Int32.mlir_type, words, [i])) for i in range(FRAGMENT)]

    def _read_scale(self, slab: int, down: int, group: int) -> Int32:
        box = self.config.weight_scale_ring.boxes
        first = slab * (box.rows * box.cols if self.config.spec.gated else WGMMA_M)
        stored = cute.make_tensor(self.scales + (first + group * box.rows + down), 1)[0]
        return stored.to(Int32) & 0xFF if stored.width == 8 else stored.to(Int32)


@dataclass(frozen=True)
class Piece:
    """DECODED_K of a stage, whose WGMMAs are one group."""

    fragments: WeightFragments
    loads: _Loads
    k: int

    def decode(self) -> None:
        """Call once the WGMMAs that last read its registers are done."""
        decoded = self.fragments.decoded
        slabs, ks = range(cute.size(decoded, [1])), range(self.k, self.k + DECODED_K, INSTRUCTION_K)
        for k, slab, i in itertools.product(ks, slabs, range(FRAGMENT)):
            held = k // INSTRUCTION_K % cute.size(decoded, [2])
            decoded[i, slab, held] = self.loads.pair(slab, i % 2 * MATRIX_ROWS, k + i // 2 * 8)
