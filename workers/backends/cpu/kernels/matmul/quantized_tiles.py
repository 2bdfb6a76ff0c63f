"""The tile for quantised weights, of any scheme.

A group's products are summed in integers, which is exact on any CPU. The groups are then scaled and added in order,
in float32. The float sums stay in memory, which leaves the registers to the integer sums of a tall tile, and so the
cost of unpacking a vector of weights is shared among many rows.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from muster.workers.backends.cpu.kernels.float16 import emit_from_float16
from muster.workers.backends.cpu.kernels.isa import BYTE_LANES, QUANTIZED_ROWS
from muster.workers.backends.cpu.kernels.matmul import layout
from muster.workers.backends.cpu.kernels.matmul.dots import BYTES, WORDS, Dots, constant
from muster.workers.backends.cpu.kernels.matmul.layout import LINE_BYTES, QUAD
from muster.workers.backends.cpu.kernels.matmul.tile_calls import Prefetcher, TileArguments
from muster.workers.backends.cpu.kernels.matmul.tiling import INDEX, PANEL, each_height, rolled_loop
from muster.workers.backends.cpu.kernels.simd import FLOAT, INT, LANES, emit_math, emit_splat
from muster.workers.checkpoints.blocks.levels import SHORT_BLOCK, Scheme

_FLOATS = ir.VectorType(FLOAT, BYTE_LANES)
_BYTE = ir.IntType(8)
_HALVES = (0, LANES)  # of a panel's outputs

_Parts = dict[tuple[int, int], Any]  # by row and half: 32 inputs' share of the sums, before the activations' scale


def emit_quantized_tile(builder: Any, words: Any, scheme: Scheme) -> None:
    tile = _Tile(builder, TileArguments(*words), scheme)
    for rows in each_height(builder, tile.arguments.rows, QUANTIZED_ROWS):
        tile.emit(rows)


class _Tile:
    def __init__(self, builder: Any, arguments: TileArguments, scheme: Scheme) -> None:
        self.arguments = arguments
        self._builder, self._scheme, self._dots = builder, scheme, Dots(builder, scheme)
        self._groups = scheme.block // scheme.group
        # The scale and minimum of each group of the current block: [terms][groups][32 outputs].
        self._terms = self._on_stack(4 * scheme.terms * self._groups * PANEL)

    def emit(self, rows: int) -> None:
        builder, scheme, arguments = self._builder, self._scheme, self.arguments
        sums, x, panel = (self._pointer(each) for each in (arguments.sums, arguments.x, arguments.panel))
        for first in range(0, rows * PANEL, BYTE_LANES):
            self._store(_FLOATS(None), self._at(sums, 4 * first))
            self._keep_in_memory()
        steps, steps_per_block = builder.udiv(arguments.inputs, INDEX(SHORT_BLOCK)), scheme.block // SHORT_BLOCK
        prefetcher = Prefetcher(builder, arguments, steps, rows)
        step_bytes, records_bytes = SHORT_BLOCK * PANEL * scheme.bits // 8, 4 * layout.RECORD_WORDS * rows
        with rolled_loop(builder, builder.udiv(steps, INDEX(steps_per_block))) as block:
            header = self._at(panel, 0, (block, PANEL * scheme.block_bytes))
            self._decode_header(header)
            with rolled_loop(builder, INDEX(steps_per_block)) as step:
                prefetcher.advance()
                levels = self._at(header, PANEL * scheme.block_bytes - steps_per_block * step_bytes, (step, step_bytes))
                records = self._at(x, 0, (block, steps_per_block * records_bytes), (step, records_bytes))
                terms = self._at(self._terms, 0, (step, 4 * PANEL * SHORT_BLOCK // scheme.group))
                with rolled_loop(builder, INDEX(LINE_BYTES), BYTES.count) as lanes:  # once for each vector of a line
                    own_sums, own_levels, own_terms = (self._at(each, 0, (lanes, 1)) for each in (sums, levels, terms))
                    parts: _Parts = {}
                    for group in range(SHORT_BLOCK // scheme.group):
                        self._keep_in_memory()
                        self._multiply_group(rows, group, own_levels, records)
                        self._scale_group(rows, group, parts, own_terms, records)
                    self._add_parts(parts, own_sums, records)

    def _multiply_group(self, rows: int, group: int, levels: Any, records: Any) -> None:
        builder, dots, quads = self._builder, self._dots, self._scheme.group // QUAD
        for row in range(rows):
            for half in _HALVES:
                dots.start((row, half), self._correction(records, row, group))
        for quad in range(group * quads, (group + 1) * quads):
            lines = (
                self._from_planes(levels, self._scheme.bits, layout.LEVEL_LINES, 2 * quad + each, dots.shift)
                for each in (0, 1)
            )
            weights = [dots.weights(line) for line in lines]
            for row in range(rows):
                four = builder.bitcast(self._word(records, row, quad, INT), BYTES)
                for half, own in zip(_HALVES, weights, strict=True):
                    dots.add((row, half), own, four)

    def _scale_group(self, rows: int, group: int, parts: _Parts, terms: Any, records: Any) -> None:
        """parts += weights' scale * dot product + weights' minimum * activations' sum"""
        builder, scheme = self._builder, self._scheme

        def term(index: int, half: int) -> Any:
            return self._load(self._at(terms, 4 * ((index * self._groups + group) * PANEL + half)), _FLOATS)

        own_terms = {half: [term(index, half) for index in range(scheme.terms)] for half in _HALVES}
        for row in range(rows):
            x_sum = self._word(records, row, layout.SUM_WORD, FLOAT)
            if scheme.group < SHORT_BLOCK:
                correction = builder.sitofp(self._correction(records, row, group), _FLOATS)
                x_sum = builder.fmul(correction, constant(_FLOATS, -1 / layout.CORRECTED_OFFSET))
            for half in _HALVES:
                factors = builder.sitofp(self._dots.total((row, half)), _FLOATS), own_terms[half][0]
                part = emit_math(builder, "fmuladd", *factors, parts[row, half]) if group else builder.fmul(*factors)
                if scheme.has_minimum:
                    part = emit_math(builder, "fmuladd", own_terms[half][1], x_sum, part)
                parts[row, half] = part

    def _add_parts(self, parts: _Parts, sums: Any, records: Any) -> None:
        """sums += activations' scale * parts"""
        for (row, half), part in parts.items():
            x_scale, place = (
                self._word(records, row, layout.SCALE_WORD, FLOAT),
                self._at(sums, 4 * (row * PANEL + half)),
            )
            self._store(emit_math(self._builder, "fmuladd", part, x_scale, self._load(place, _FLOATS)), place)
        self._keep_in_memory()

    def _decode_header(self, header: Any) -> None:
        """Fills `self._terms`, with the same exact products as `Levels.group_terms`."""
        builder, scheme = self._builder, self._scheme
        if not scheme.multiplier_bits:
            for first in range(0, scheme.terms * self._groups * PANEL, BYTE_LANES):
                self._store(self._factors(header, first), self._at(self._terms, 4 * first))
            return
        planes, lines = self._at(header, PANEL * scheme.factor_bytes), scheme.terms * self._groups * PANEL // LINE_BYTES
        multipliers = planes
        if scheme.multiplier_bits < 8:
            multipliers = self._on_stack(lines * LINE_BYTES)
            for line in range(lines):
                for first in range(0, LINE_BYTES, BYTES.count):
                    vector = self._from_planes(self._at(planes, first), scheme.multiplier_bits, lines, line)
                    self._store(vector, self._at(multipliers, line * LINE_BYTES + first))
        columns = range(0, PANEL, BYTE_LANES)
        factors = {
            (term, first): self._factors(header, term * PANEL + first)
            for term in range(scheme.terms)
            for first in columns
        }
        with rolled_loop(builder, INDEX(self._groups)) as group:
            for (term, first), factor in factors.items():
                place = term * self._groups * PANEL + first
                small = self._load(self._at(multipliers, place, (group, PANEL)), ir.VectorType(_BYTE, BYTE_LANES))
                whole = builder.sub(builder.zext(small, WORDS), constant(WORDS, scheme.multiplier_offset))
                product = builder.fmul(builder.sitofp(whole, _FLOATS), factor)
                self._store(product, self._at(self._terms, 4 * place, (group, 4 * PANEL)))

    def _factors(self, header: Any, first: int) -> Any:
        """A vector of the block's factors, made smaller by as much as `Dots` makes the sums larger."""
        builder, scheme = self._builder, self._scheme
        unit = constant(_FLOATS, scheme.unit / (1 << self._dots.shift))
        if scheme.factor == "float32":
            return builder.fmul(self._load(self._at(header, 4 * first), _FLOATS), unit)
        if scheme.factor == "float16":
            halves = self._load(self._at(header, 2 * first), ir.VectorType(ir.IntType(16), BYTE_LANES))
            return builder.fmul(emit_from_float16(builder, halves), unit)
        exponents = builder.zext(self._load(self._at(header, first), ir.VectorType(_BYTE, BYTE_LANES)), WORDS)
        normal = builder.shl(builder.sub(exponents, constant(WORDS, 1)), constant(WORDS, 23))
        subnormal = builder.shl(builder.add(exponents, constant(WORDS, 1)), constant(WORDS, 21))
        is_subnormal = builder.icmp_signed("<", exponents, constant(WORDS, 2))
        return builder.bitcast(builder.select(is_subnormal, subnormal, normal), _FLOATS)

    def _from_planes(self, planes: Any, bits: int, lines: int, line: int, place: int = 0) -> Any:
        """A vector of the numbers in one of `lines` lines, each `place` bits up in its byte."""
        builder, numbers, start = self._builder, WORDS(None), 0
        for width in layout.PLANE_WIDTHS[bits]:
            own_line, field = divmod(line, 8 // width)
            words = self._load(self._at(planes, start + own_line * LINE_BYTES), WORDS)
            shift = field * width - place
            moved = (builder.lshr if shift > 0 else builder.shl)(words, constant(WORDS, abs(shift)))
            mask = ((1 << width) - 1 << place) * 0x01010101
            numbers = builder.or_(numbers, builder.and_(moved, constant(WORDS, mask)))
            start, place = start + lines * LINE_BYTES * width // 8, place + width
        return builder.bitcast(numbers, BYTES)

    def _correction(self, records: Any, row: int, group: int) -> Any:
        half = 0 if self._scheme.group == SHORT_BLOCK else 1 + group
        return self._word(records, row, layout.CORRECTION_WORD + half, INT)

    def _word(self, records: Any, row: int, index: int, kind: Any) -> Any:
        """One word of a row's record, in every lane."""
        word = self._load(self._at(records, 4 * (row * layout.RECORD_WORDS + index)), kind)
        return emit_splat(self._builder, word, BYTE_LANES)

    def _keep_in_memory(self) -> None:
        """An empty instruction that may touch memory. Without it LLVM moves the sums to registers, or calls memset."""
        self._builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    def _on_stack(self, size: int) -> Any:
        with self._builder.goto_entry_block():
            memory = self._builder.alloca(_BYTE, size)
        memory.align = LINE_BYTES
        return memory

    def _pointer(self, address: Any) -> Any:
        return self._builder.inttoptr(address, cgutils.voidptr_t)

    def _at(self, pointer: Any, offset: int, *strided: tuple[Any, int]) -> Any:
        """`offset` bytes on, and then `index * stride` for each of `strided`."""
        for index, stride in strided:
            pointer = self._builder.gep(pointer, [self._builder.mul(index, INDEX(stride))])
        return self._builder.gep(pointer, [INDEX(offset)])

    def _load(self, pointer: Any, kind: Any) -> Any:
        return self._builder.load(self._builder.bitcast(pointer, kind.as_pointer()), typ=kind, align=1)

    def _store(self, value: Any, pointer: Any) -> None:
        self._builder.store(value, self._builder.bitcast(pointer, value.type.as_pointer()), align=1)
