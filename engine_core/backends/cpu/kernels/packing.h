// What linear.cpp needs of a weight format: one part of a matrix, and the loops that work on it.
//
// A part's outputs are cut into panels of 16, and two panels make a strip. A strip of a gated part
// is a panel of gates and the panel that they gate. Spare lanes hold zeros.
#pragma once

#include "kernels.h"

struct PartShape {
  int outputs, inputs;
  bool gated;
};

// See Encoding in the backend interface, and `Layout` in layouts.py, which reduces one to this.
enum class ScaleType { kFloat32, kFloat16, kBfloat16, kE4m3, kE8m0, kNone, kCount };
enum class Levels { kCodes, kTable, kE4m3, kCount };
enum class RowScales { kNone, kMultiply, kDivide, kCount };
constexpr int kEncodedBlock = 256;  // inputs

struct Encoding {
  int bits, run;
  Levels levels;
  uint8_t table[16];
  int zero;    // of the codes, or of the table's entries
  float unit;  // a power of two, by which every level is multiplied
  ScaleType scale_type;
  bool zero_points, offsets;
  int factor_bits;  // if not 0, a scale and an offset serve a whole block
  RowScales row_scales;
  int input_bits;
  bool ordered, column_scales;
  int rotation;
};

// The arrays of QuantizedRows as bytes, each with no rows if it is absent. Floats come as `codes`.
struct SourceRows {
  using Bytes = Table<const std::byte>;
  Bytes codes, scales, offsets, factors, offset_factors, zero_points, row_scales;
  Bytes order, column_scales;  // one row each
  Format floats;               // their type, if they are floats
};

// Where an output lies.
struct Place {
  int strip, half, lane;
};

constexpr int kMostTileRows = 16;

// Rows that pass over a strip together, while it is in the cache. They form even tiles.
struct RowBlock {
  std::byte* inputs;  // prepared
  int rows;
};

// Takes each tile's products while they are in the cache.
class Receiver {
 public:
  virtual void expect(int first_row, int rows) const = 0;  // a while before `take`
  virtual void take(int first_row, int rows) const = 0;

 protected:
  ~Receiver() = default;
};

class Packing : public PartShape {
 public:
  virtual ~Packing() = default;

  int width() const { return gated ? outputs / 2 : outputs; }
  int strip_width() const { return gated ? 16 : 32; }
  int strips() const { return gated ? (outputs / 2 + 15) / 16 : (outputs + 31) / 32; }
  Place locate(int output) const {
    const int column = output % width();
    return {column / strip_width(), gated ? output / width() : column / 16 % 2, column % 16};
  }

  virtual size_t bytes() const = 0;

  virtual bool takes(const SourceRows& source) const = 0;
  virtual void pack_shared(std::byte*, const SourceRows&) const {}  // what no one output owns
  // Stores `count` of the source's rows in adjacent lanes of one panel.
  virtual void pack(std::byte* data, Place place, const SourceRows& source, int first,
                    int count) const = 0;
  // Gives one output's weights. `to` has room for whole blocks of kEncodedBlock.
  virtual void unpack(const std::byte* data, Place place, float* to) const = 0;

  virtual int tile_rows() const = 0;  // at most kMostTileRows
  virtual size_t prepared_bytes(int rows) const = 0;  // of a block of rows
  // Puts the inputs of one of a block's tiles into the form in which `multiply` reads them.
  virtual void prepare(const std::byte* data, const float* const* x, RowBlock block, int first_row,
                       int rows) const = 0;
  // Writes products[block.rows][32], and may spoil the rows up to a multiple of kMostTileRows. The
  // strip that is likely to come next is prefetched.
  virtual void multiply(const std::byte* data, int strip, const std::byte* next_data,
                        int next_strip, RowBlock block, float* products,
                        const Receiver* receiver) const = 0;

 protected:
  explicit Packing(PartShape shape) : PartShape(shape) {}
};

using SharedPacking = std::shared_ptr<const Packing>;

// An extension's builds of these two give null for the formats that are multiplied as floats.
SharedPacking plain_packing(Format format, PartShape shape);  // formats.cpp
SharedPacking encoded_packing(const Encoding& encoding, PartShape shape);

// What the module of an extension, such as VNNI, gives to the module that it extends. Each function
// returns `lesser`, or a faster packing with the same bytes and the same results.
struct Extension {
  static constexpr char kCapsuleName[] = "extension";
  SharedPacking (*plain)(Format format, SharedPacking lesser);
  SharedPacking (*encoded)(const Encoding& encoding, SharedPacking lesser);
};
using Extensions = std::vector<const Extension*>;  // each builds on those before it
