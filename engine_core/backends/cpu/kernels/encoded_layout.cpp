// Moves encoded weights into their records and back, without changing a value.
#include "encoded_layout.h"

#include "rotation.h"

namespace {

// Copies what a row has of `count` items from `first` on, and zeros for the rest.
INLINE void copy_padded(void* to, SourceRows::Bytes from, int row, int first, int count) {
  const int found = std::clamp(from.width - first, 0, count);
  if (found == count) return void(std::memcpy(to, from[row] + first, count));
  if (found) std::memcpy(to, from[row] + first, found);
  std::memset(static_cast<std::byte*>(to) + found, 0, count - found);
}

// Spreads items of `size` bytes, so that each has a line of 16 lanes to itself.
void spread(std::byte* to, int lane, SourceRows::Bytes from, int row, int first, int count,
            int size) {
  if (!from.rows) return;
  with_one_of<1, 2, 4>(size, [&](auto bytes) {
    for (int i = 0; i < std::min(count, from.width / bytes() - first); ++i) {
      std::memcpy(to + (i * kLanes + lane) * bytes(), from[row] + (first + i) * bytes(), bytes());
    }
  });
}

}  // namespace

EncodedWeights::EncodedWeights(const Encoding& encoding, PartShape shape)
    : Packing(shape),
      encoding_(encoding),
      blocks_(divide_up(inputs, kEncodedBlock)),
      whole_(encoding, kEncodedBlock),
      last_(encoding, inputs - (blocks_ - 1) * kEncodedBlock),
      panel_bytes_(size_t(blocks_ - 1) * whole_.bytes + last_.bytes),
      second_(strips() * panel_bytes_),
      row_scales_(2 * second_),
      order_(encoding.row_scales == RowScales::kNone ? row_scales_
                                                     : row_scale_at({strips(), 0, 0})),
      column_scales_(order_ + (encoding.ordered ? inputs * sizeof(int32_t) : 0)),
      end_(column_scales_ + (encoding.column_scales ? inputs * sizeof(float) : 0)) {}

bool EncodedWeights::takes(const SourceRows& source) const {
  const auto has = [](SourceRows::Bytes array, bool wanted, int rows, int width) {
    return wanted && width ? array.rows == rows && array.width == width : !array.rows;
  };
  const Encoding& own = encoding_;
  const int rows = source.codes.rows, runs = divide_up(inputs, own.run);
  const int scales = (own.factor_bits ? blocks_ : runs) * scale_bytes(own.scale_type);
  return source.codes.width == inputs && has(source.scales, true, rows, scales) &&
         has(source.offsets, own.offsets, rows, scales) &&
         has(source.factors, own.factor_bits, rows, runs) &&
         has(source.offset_factors, own.factor_bits && own.offsets, rows, runs) &&
         has(source.zero_points, own.zero_points, rows, runs) &&
         has(source.row_scales, own.row_scales != RowScales::kNone, rows, 4) &&
         has(source.order, own.ordered, 1, 4 * inputs) &&
         has(source.column_scales, own.column_scales, 1, 4 * inputs);
}

void EncodedWeights::pack_shared(std::byte* data, const SourceRows& source) const {
  std::copy_n(source.order.data, column_scales_ - order_, data + order_);
  std::copy_n(source.column_scales.data, end_ - column_scales_, data + column_scales_);
}

void EncodedWeights::pack(std::byte* data, Place place, const SourceRows& source, int first,
                          int count) const {
  for (int block = 0; block < blocks_; ++block) {
    std::byte* const to = data + record_at(place.strip, place.half, block);
    for (int i = 0; i < count; ++i) pack_record(to, place.lane + i, source, first + i, block);
  }
  if (source.row_scales.rows) {
    std::memcpy(data + row_scale_at(place), source.row_scales[first], count * sizeof(float));
  }
}

void EncodedWeights::pack_record(std::byte* to, int lane, const SourceRows& source, int row,
                                 int block) const {
  const Record& own = record(block);
  const int size = scale_bytes(encoding_.scale_type), first_run = block * whole_.runs;
  spread(to, lane, source.scales, row, block * whole_.scales, own.scales, size);
  spread(to + own.offsets, lane, source.offsets, row, block * whole_.scales, own.scales, size);
  spread(to + own.zero_points, lane, source.zero_points, row, first_run, own.runs, 1);
  if (encoding_.factor_bits) {
    uint32_t quads[2 * kMostRuns / 4];
    for (int i = 0; i < own.factor_quads; ++i) {
      copy_padded(quads + i, source.factors, row, first_run + 4 * i, 4);
      if (!encoding_.offsets) continue;
      copy_padded(quads + own.factor_quads + i, source.offset_factors, row, first_run + 4 * i, 4);
    }
    // Within the bits that are kept, this adds the bias.
    for (int i = 0; i < own.factor_quads; ++i) quads[i] ^= factor_bias(encoding_) * kEachByte;
    with_one_of<4, 6, 8>(encoding_.factor_bits, [&](auto bits) {
      with_one_of<1, 2, 3, 4, 6, 8>(own.all_factor_quads(encoding_), [&](auto all) {
        write_quads(to + own.factors + 4 * lane, bits(), all(), quads);
      });
    });
  }

  uint32_t quads[kEncodedBlock / 4];
  copy_padded(quads, source.codes, row, block * kEncodedBlock, kEncodedBlock);
  if (encoding_.levels == Levels::kE4m3) {  // multiplied as floats, one input at a time
    const auto* const codes = reinterpret_cast<const uint8_t*>(quads);
    for (int k = 0; k < own.inputs; ++k) {
      to[own.codes + k * kLanes + lane] = std::byte((codes[k] & 0x7f) == 0x7f ? 0 : codes[k]);
    }
    return;
  }
  with_one_of<1, 2, 3, 4, 5, 6, 7, 8>(encoding_.bits, [&](auto bits) {
    for (int unit = 0; unit < own.inputs / kUnit; ++unit) {
      write_quads(to + own.codes + unit * bits() * kCacheLine + 4 * lane, bits(), kUnitQuads,
                  quads + unit * kUnitQuads);
    }
  });
}

// The operations and their order are those of `dequantize` in quantized.py.
void EncodedWeights::unpack_record(const std::byte* from, int lane, const Record& own,
                                   float row_scale, float* to) const {
  const Encoding& encoding = encoding_;
  const int base = lane / kWidth * kWidth;
  if (encoding.levels == Levels::kE4m3) {
    for (int k = 0; k < own.inputs; ++k) {
      to[k] = load_small_e4m3(from + own.codes + k * kLanes + base)[lane - base];
    }
  } else {
    uint32_t quads[kEncodedBlock / 4];
    with_one_of<1, 2, 3, 4, 5, 6, 7, 8>(encoding.bits, [&](auto bits) {
      for (int unit = 0; unit < own.inputs / kUnit; ++unit) {
        const std::byte* const lines = from + own.codes + unit * bits() * kCacheLine + 4 * lane;
        UNROLL for (int q = 0; q < kUnitQuads; ++q) {
          quads[unit * kUnitQuads + q] = read_quad<uint32_t>(lines, bits(), kUnitQuads, q);
        }
      }
    });
    const auto* const codes = reinterpret_cast<const uint8_t*>(quads);
    for (int k = 0; k < own.inputs; ++k) {
      to[k] = encoding.levels == Levels::kTable ? encoding.table[codes[k]] : codes[k];
    }
  }
  const auto of_run = [&](int place, int first_quad, int run) {
    const int index = (encoding.factor_bits ? 0 : run) * kLanes + base;
    const float scale = load_scales(encoding.scale_type, from + place, index)[lane - base];
    if (!encoding.factor_bits) return scale;
    const uint32_t quad = read_quad<uint32_t>(from + own.factors + 4 * lane, encoding.factor_bits,
                                              own.all_factor_quads(encoding), first_quad + run / 4);
    return scale * float(int(quad >> run % 4 * 8 & 255) - factor_bias(encoding));
  };
  for (int run = 0; run < own.runs; ++run) {
    float step = of_run(0, 0, run);
    step = encoding.row_scales == RowScales::kDivide ? step / row_scale : step * row_scale;
    const float shift = encoding.offsets ? of_run(own.offsets, own.factor_quads, run) : -0.0f;
    const float zero =
        encoding.zero_points ? int(from[own.zero_points + run * kLanes + lane]) : encoding.zero;
    for (int k = run * encoding.run; k < std::min((run + 1) * encoding.run, own.inputs);
         k += kWidth) {
      store(to + k, (load(to + k) - zero) * encoding.unit * step + shift);
    }
  }
}

void EncodedWeights::unpack(const std::byte* data, Place place, float* to) const {
  const bool scaled = encoding_.row_scales != RowScales::kNone;
  const float row_scale = scaled ? read<float>(data + row_scale_at(place)) : 1;
  for (int block = 0; block < blocks_; ++block) {
    const int first = block * kEncodedBlock, count = std::min(kEncodedBlock, inputs - first);
    float weights[kEncodedBlock];
    unpack_record(data + record_at(place.strip, place.half, block), place.lane, record(block),
                  row_scale, weights);
    if (encoding_.rotation) rotate(weights, record(block).inputs, encoding_.rotation);
    for (int k = 0; encoding_.column_scales && k < count; ++k) {
      weights[k] *= read<float>(data + column_scales_ + 4 * (first + k));
    }
    for (int k = 0; k < count; ++k) to[input_of(data, first + k)] = weights[k];
  }
}

// An order may come from a damaged file, so it is kept within the row.
INLINE int EncodedWeights::input_of(const std::byte* data, int column) const {
  if (!encoding_.ordered) return column;
  return int(std::min(read<uint32_t>(data + order_ + 4 * column), uint32_t(inputs - 1)));
}

const float* EncodedWeights::block_of(const std::byte* data, const float* x, int block,
                                      float (&room)[kEncodedBlock]) const {
  const int first = block * kEncodedBlock, count = std::min(kEncodedBlock, inputs - first);
  if (encoding_.ordered) {
    for (int k = 0; k < count; ++k) room[k] = x[input_of(data, first + k)];
  } else if (count < kEncodedBlock || encoding_.column_scales || encoding_.rotation) {
    std::copy_n(x + first, count, room);
  } else {
    return x + first;
  }
  std::fill(room + count, room + kEncodedBlock, 0);
  const auto* const scales = reinterpret_cast<const float*>(data + column_scales_) + first;
  for (int k = 0; encoding_.column_scales && k < count; k += kWidth) {
    store(room + k, load(room + k) * load_first(scales + k, count - k));
  }
  if (encoding_.rotation) rotate(room, record(block).inputs, encoding_.rotation);
  return room;
}
