// Checks the description of a matrix, and lays its parts end to end.
#include "arguments.h"

namespace {

constexpr int kMostInputs = 1 << 24, kMostOutputs = INT_MAX / 2;

template <class Enum>
Enum known(int number) {
  require(number >= 0 && number < int(Enum::kCount), "unknown weight format");
  return Enum(number);
}

bool divides_block(int size) { return size > 0 && kEncodedBlock % size == 0; }

// From a Layout of layouts.py.
Encoding parse_encoding(PyObject* tuple, int inputs) {
  Encoding found{};
  PyObject* table;
  int levels, scale_type, zero_points, offsets, row_scales, ordered, column_scales;
  parse(tuple, "iiiSifippiiippi", &found.bits, &found.run, &levels, &table, &found.zero,
        &found.unit, &scale_type, &zero_points, &offsets, &found.factor_bits, &row_scales,
        &found.input_bits, &ordered, &column_scales, &found.rotation);
  found.levels = known<Levels>(levels);
  found.scale_type = known<ScaleType>(scale_type);
  found.row_scales = known<RowScales>(row_scales);
  found.zero_points = zero_points;
  found.offsets = offsets;
  found.ordered = ordered;
  found.column_scales = column_scales;
  const int entries = found.levels == Levels::kTable ? 16 : 0, factor_bits = found.factor_bits;
  require(found.bits >= 1 && found.bits <= 8 && found.zero >= 0 && found.zero <= 255 &&
              PyBytes_Size(table) == entries && (!entries || found.bits == 4) &&
              (found.levels != Levels::kE4m3 || found.bits == 8),
          "an encoding has impossible codes");
  std::copy_n(PyBytes_AsString(table), entries, found.table);
  require(divides_block(found.run) && found.run >= 16 &&
              (!factor_bits ||
               (found.run <= 64 && factor_bits >= 4 && factor_bits <= 8 && factor_bits % 2 == 0)),
          "an encoding has impossible runs");
  require(!found.rotation || (divides_block(found.rotation) && inputs % found.rotation == 0),
          "a rotation does not fit the matrix");
  return found;
}

SharedPacking parse_packing(PyObject* format, PartShape shape, const Extensions& extensions) {
  if (PyTuple_Check(format)) {
    const Encoding encoding = parse_encoding(format, shape.inputs);
    SharedPacking packing = encoded_packing(encoding, shape);
    for (const Extension* each : extensions) packing = each->encoded(encoding, packing);
    return packing;
  }
  const int number = int(PyLong_AsLong(format));
  if (PyErr_Occurred()) throw PythonError{};
  SharedPacking packing = plain_packing(known<Format>(number), shape);
  for (const Extension* each : extensions) packing = each->plain(Format(number), packing);
  return packing;
}

}  // namespace

Matrix describe_matrix(PyObject* parts, int inputs, bool gated, const Extensions& extensions) {
  require(PyTuple_Check(parts), "a tuple is needed");
  const Py_ssize_t count = PyTuple_Size(parts);
  Matrix matrix{nullptr, 0, {}, 0, inputs, gated, Activation::kNone};
  int panels = 0;
  for (Py_ssize_t i = 0; i < count; ++i) {
    PyObject* format;
    PartShape shape{0, inputs, gated && count == 1};
    parse(PyTuple_GetItem(parts, i), "iO", &shape.outputs, &format);
    require(shape.outputs > 0 && shape.outputs <= kMostOutputs - 16 * panels && inputs > 0 &&
                inputs <= kMostInputs && !(shape.gated && shape.outputs % 2),
            "a matrix has an impossible shape");
    const auto packing = parse_packing(format, shape, extensions);
    matrix.parts.push_back({packing, matrix.bytes, matrix.outputs, panels});
    matrix.bytes += (packing->bytes() + 63) / 64 * 64;
    matrix.outputs += shape.outputs;
    panels += 2 * packing->strips();
  }
  require(count > 0, "a matrix needs a part");
  require(
      !gated || count == 1 || (count == 2 && 2 * matrix.parts[1].first_output == matrix.outputs),
      "the parts of a gated matrix must be its halves");
  return matrix;
}
