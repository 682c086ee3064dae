"""Turns a tile of packed weights into floats, in registers.

A weight comes out as its float32 value, `QuantizedRows.dequantize`, rounded once to the type asked
for. So a packed matrix gives the bits of a matrix of floats that holds those values.

No integer is converted. Two codes at a time are set into the fractions of two 16-bit floats, from
which one subtraction leaves their levels.

Triton keeps all this in each thread only as long as it can carry the layout of the loaded words
forward. `reshape` lets it, and an index of None stops it: so the codes take the one and the fields
the other. `tl.join` would make it regroup a dot product's inputs, which changes the sums' bits.
tests/backends/cuda/test_compile_formats.py checks for both.
"""

import triton
import triton.language as tl

_BOTH = tl.constexpr(0x10001)  # times a 16-bit pattern, puts it in both halves of a word
_SIGNS = tl.constexpr(-0x7FFF8000)  # of both halves; as floats, two negative zeros


@triton.jit
def weights_tile(
    weights: tl.tensor, outputs: tl.tensor, held: tl.tensor, first: tl.tensor,
    PART: tl.constexpr, COUNT: tl.constexpr, DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[outputs, COUNT]: the `held` outputs' weights from input `first`, a multiple of COUNT, on.

    Those past the end of a row are finite.
    """
    if PART.packing is None:
        inputs = first + tl.arange(0, COUNT)[None, :]
        places = floats_of(weights, PART) + outputs[:, None].to(tl.int64) * PART.stride + inputs
        tile = tl.load(places, held[:, None] & (inputs < PART.inputs), other=0)
    else:
        tile = _widened(weights, outputs, held, first, PART, COUNT, DTYPE)
    return tile.to(DTYPE)


@triton.jit
def floats_of(weights: tl.tensor, PART: tl.constexpr) -> tl.tensor:
    return weights.to(tl.pointer_type(PART.float_type)) + PART.start


@triton.jit
def _widened(
    words: tl.tensor, outputs: tl.tensor, held: tl.tensor, first: tl.tensor,
    PART: tl.constexpr, COUNT: tl.constexpr, DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    PACKING: tl.constexpr = PART.packing
    # If 16 bits hold both the level and the step, their product there is already rounded rightly.
    PLAIN: tl.constexpr = (
        PACKING.factors is None and PACKING.offsets is None and PACKING.row_scales is None
    )
    IN_FLOAT16: tl.constexpr = PLAIN and tl.float16 == DTYPE and PACKING.scale_type == "float16"
    IN_BFLOAT16: tl.constexpr = (
        PLAIN
        and tl.bfloat16 == DTYPE
        and (PACKING.scale_type == "bfloat16" or PACKING.scale_type == "float8_e8m0fnu")
        and (PACKING.levels == "e4m3" or (PACKING.bits <= 6 and PACKING.levels != "table"))
    )
    HALF: tl.constexpr = tl.bfloat16 if IN_BFLOAT16 else tl.float16
    levels = _levels(words, outputs, held, first, PART, COUNT, HALF)
    scales = _field(words, outputs, held, first, PART, PACKING.scales, COUNT)
    if IN_FLOAT16 or IN_BFLOAT16:
        if PACKING.scale_type == "float8_e8m0fnu":
            scales = tl.maximum(scales << 7, 1 << 6)
        tile = _apart(_fma(levels, scales * _BOTH, _SIGNS, HALF), HALF)
    else:
        tile = _apart(levels, HALF).to(tl.float32)
        steps = _as_float(scales, PACKING.scale_type)
        if PACKING.factors is not None:
            factors = _field(words, outputs, held, first, PART, PACKING.factors, COUNT)
            steps = _times(steps, factors - PACKING.factor_zero)
        if PACKING.row_scales is not None:
            own = tl.load(words + PACKING.row_scales + outputs, held, other=0x3F800000)
            own = own[:, None, None].to(tl.float32, bitcast=True)
            steps = _over(steps, own) if PACKING.divides else steps * own
        if PACKING.offsets is None:
            tile *= steps
        else:
            shifts = _field(words, outputs, held, first, PART, PACKING.offsets, COUNT)
            shifts = _as_float(shifts, PACKING.scale_type)
            if PACKING.factors is not None:
                factors = _field(words, outputs, held, first, PART, PACKING.offset_factors, COUNT)
                shifts = _times(shifts, factors)
            tile = tl.fma(tile, steps, shifts)
    return tl.reshape(tile, (outputs.shape[0], COUNT))


@triton.jit
def _levels(
    words: tl.tensor, outputs: tl.tensor, held: tl.tensor, first: tl.tensor,
    PART: tl.constexpr, COUNT: tl.constexpr, HALF: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[outputs, runs, words of a run]: each word holds two adjacent levels, exactly."""
    PACKING: tl.constexpr = PART.packing
    FRACTION: tl.constexpr = HALF.fp_mantissa_width
    SPAN: tl.constexpr = PACKING.scales.span if PACKING.factors is None else PACKING.factors.span
    RUNS: tl.constexpr = (COUNT + SPAN - 1) // SPAN
    # The float whose last bit is worth one code.
    WHOLE: tl.constexpr = (HALF.exponent_bias + FRACTION - PACKING.point) << FRACTION
    SMALL_FLOATS: tl.constexpr = PACKING.levels == "e2m1" or PACKING.levels == "e4m3"
    if SMALL_FLOATS:
        # Set under the same point in a wider float, a code is off only by the exponents' biases.
        codes = _plane(words, outputs, held, first, PART, PACKING.planes[0], COUNT)
        sizes = _pairs(codes, PACKING.bits, FRACTION - (1 if PACKING.bits == 4 else 3))
        signs = _pairs(codes, PACKING.bits, 16 - PACKING.bits) & _SIGNS
        SIZE: tl.constexpr = (7 << FRACTION - 1) if PACKING.bits == 4 else (127 << FRACTION - 3)
        pairs = _masked_into(sizes, SIZE * _BOTH, signs)
    elif PACKING.levels == "table":
        codes = _plane(words, outputs, held, first, PART, PACKING.planes[0], COUNT)
        low, high = _looked_up(codes, PACKING), _looked_up(codes >> 16, PACKING)
        pairs = _bytes(low, high, (tl.arange(0, 4) * 0x101 + 0x400)[None, None, :, None, None])
        pairs = tl.reshape(pairs, (outputs.shape[0], COUNT // 8, 4, 1))
        pairs = _masked_into(pairs, 255 * _BOTH, WHOLE * _BOTH)
    else:
        pairs = WHOLE * _BOTH
        for index in tl.static_range(len(PACKING.planes)):
            codes = _plane(words, outputs, held, first, PART, PACKING.planes[index], COUNT)
            pairs = _with_plane(pairs, codes, PACKING.planes[index])
    pairs = tl.reshape(pairs, (outputs.shape[0], RUNS, COUNT // RUNS // 2))
    ONE: tl.constexpr = (HALF.exponent_bias << FRACTION) * _BOTH
    if SMALL_FLOATS:
        BIAS: tl.constexpr = 1 if PACKING.bits == 4 else 7
        levels = _fma(pairs, (2 * HALF.exponent_bias - BIAS << FRACTION) * _BOTH, _SIGNS, HALF)
    elif PACKING.zero_points is None:
        levels = _fma(pairs, ONE, (WHOLE + PACKING.zero) * _BOTH + _SIGNS, HALF)
    else:
        zeros = _field(words, outputs, held, first, PART, PACKING.zero_points, COUNT)
        levels = _fma(pairs, ONE, zeros * _BOTH + (WHOLE * _BOTH + _SIGNS), HALF)
    return levels


@triton.jit
def _apart(pairs: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """The two floats of each word, along the last of three dimensions."""
    OUTPUTS: tl.constexpr = pairs.shape[0]
    RUNS: tl.constexpr = pairs.shape[1]
    halves = tl.reshape(pairs, (OUTPUTS, RUNS, pairs.shape[2], 1)) >> 16 * tl.arange(0, 2)
    return tl.reshape(_as_half(halves, HALF), (OUTPUTS, RUNS, 2 * pairs.shape[2]))


@triton.jit
def _plane(
    words: tl.tensor, outputs: tl.tensor, held: tl.tensor, first: tl.tensor,
    PART: tl.constexpr, PLANE: tl.constexpr, COUNT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[outputs, a thread's words, 1, threads, 1]"""
    GROUPS: tl.constexpr = COUNT // PLANE.group
    groups = (first // PLANE.group + tl.arange(0, GROUPS))[:, None, None].to(outputs.dtype)
    WORDS: tl.constexpr = PLANE.words
    starts = (groups * PART.height + outputs[None, :, None]) * (4 * WORDS)
    places = words + PLANE.start + (starts + tl.arange(0, 4 * WORDS)[None, None, :])
    inside = held[None, :, None]
    if PART.stride % COUNT:
        inside = inside & (groups < PART.stride // PLANE.group)
    # No wider, or a thread would load its neighbour's words.
    codes = tl.load(tl.max_contiguous(places, (1, 1, WORDS)), inside, other=0)
    codes = tl.permute(tl.reshape(codes, (GROUPS, outputs.shape[0], 4, WORDS)), (1, 0, 3, 2))
    return tl.reshape(codes, (outputs.shape[0], GROUPS * WORDS, 1, 4, 1))


@triton.jit
def _pairs(codes: tl.tensor, BITS: tl.constexpr, PLACE: tl.constexpr) -> tl.tensor:
    """[outputs, eights, threads, 1]: a word with a code at bit PLACE of each half, amid junk."""
    shifts = (tl.arange(0, 16 // BITS) * BITS - PLACE)[None, None, :, None, None]
    moved = codes >> tl.maximum(shifts, 0) << tl.maximum(-shifts, 0)
    return tl.reshape(moved, (codes.shape[0], codes.shape[1] * (16 // BITS), 4, 1))


@triton.jit
def _with_plane(pairs: tl.tensor, codes: tl.tensor, PLANE: tl.constexpr) -> tl.tensor:
    MASK: tl.constexpr = ((1 << PLANE.bits) - 1 << PLANE.place) * _BOTH
    return _masked_into(_pairs(codes, PLANE.bits, PLANE.place), MASK, pairs)


@triton.jit
def _looked_up(codes: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    """The table's four bytes for the four codes in a word's low half."""
    within = codes & 0x7777
    early = _bytes(PACKING.table[0], PACKING.table[1], within)
    late = _bytes(PACKING.table[2], PACKING.table[3], within)
    return _bytes(early, late, _masked_into(codes >> 1, 0x4444, 0x3210))


@triton.jit
def _field(
    words: tl.tensor, outputs: tl.tensor, held: tl.tensor, first: tl.tensor,
    PART: tl.constexpr, FIELD: tl.constexpr, COUNT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[outputs, items, 1]: the bits of each item that COUNT inputs meet."""
    PER_WORD: tl.constexpr = 32 // FIELD.bits
    ITEMS: tl.constexpr = (COUNT + FIELD.span - 1) // FIELD.span
    WORDS: tl.constexpr = (ITEMS + PER_WORD - 1) // PER_WORD
    own = (first // (FIELD.span * PER_WORD) + tl.arange(0, WORDS))[:, None].to(outputs.dtype)
    inside = held[None, :]
    if PART.stride % COUNT:
        inside = inside & (own < FIELD.words)
    items = tl.load(words + FIELD.start + (own * PART.height + outputs[None, :]), inside, other=0)
    items = tl.trans(items)[:, :, None]
    if PER_WORD > 1:
        places = tl.arange(0, ITEMS // WORDS)[None, None, :]
        if ITEMS < PER_WORD:
            places += first // FIELD.span % PER_WORD
        items = items >> places * FIELD.bits & (1 << FIELD.bits) - 1
    return tl.reshape(items, (outputs.shape[0], ITEMS, 1))


@triton.jit
def _times(of_blocks: tl.tensor, factors: tl.tensor) -> tl.tensor:
    """Each run's factor times its block's value."""
    OUTPUTS: tl.constexpr = factors.shape[0]
    BLOCKS: tl.constexpr = of_blocks.shape[1]
    by_block = tl.reshape(factors, (OUTPUTS, BLOCKS, factors.shape[1] // BLOCKS))
    return tl.reshape(by_block.to(tl.float32) * of_blocks, factors.shape)


@triton.jit
def _over(values: tl.tensor, divisors: tl.tensor) -> tl.tensor:
    """The rounded quotient, in three instructions once the loop has its reciprocals."""
    reciprocals = tl.div_rn(tl.full(divisors.shape, 1, tl.float32), divisors)
    near = values * reciprocals
    return tl.fma(tl.fma(-near, divisors, values), reciprocals, near)


@triton.jit
def _as_float(bits: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    if TYPE == "float16":
        values = _as_half(bits, tl.float16).to(tl.float32)
    elif TYPE == "float8_e4m3fn":  # which sm_80 cannot convert
        values = _as_half((bits + (bits & 0x80)) << 7, tl.float16).to(tl.float32) * 256
    elif TYPE == "float8_e8m0fnu":  # its least value is a subnormal float32
        values = tl.maximum(bits << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        values = (bits << (16 if TYPE == "bfloat16" else 0)).to(tl.float32, bitcast=True)
    return values


@triton.jit
def _as_half(bits: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return bits.to(tl.int16).to(HALF, bitcast=True)


@triton.jit
def _masked_into(bits: tl.tensor, mask: tl.tensor, others: tl.tensor) -> tl.tensor:
    """`bits & mask | others`, which with constants would compile to two instructions."""
    return tl.inline_asm_elementwise(
        "lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", [bits, mask, others], tl.int32, True, 1
    )


@triton.jit
def _bytes(low: tl.tensor, high: tl.tensor, choices: tl.tensor) -> tl.tensor:
    """Each of the low four nibbles of `choices` picks one of the two words' eight bytes."""
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, choices], tl.int32, True, 1
    )


@triton.jit
def _fma(x: tl.tensor, y: tl.tensor, z: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """`x * y + z` in both halves of a word. The assembler by itself pairs the wrong floats."""
    TYPE: tl.constexpr = "f16x2" if tl.float16 == HALF else "bf16x2"
    return tl.inline_asm_elementwise(
        f"fma.rn.{TYPE} $0, $1, $2, $3;", "=r,r,r,r", [x, y, z], tl.int32, True, 1
    )
