// The Python module of an extension: an instruction set that adds only integer products to another.
//
// Its one attribute is a capsule for that other module's `Kernels`. Import it only on a processor
// that has the extension.
#include <Python.h>

#include "../packing.h"
#include "../processor.h"

// in_planes.cpp. Each gives null if planes would not pay.
SharedPacking plain_in_planes(Format format, SharedPacking lesser);
SharedPacking encoded_in_planes(const Encoding& encoding, SharedPacking lesser);

namespace {

SharedPacking plain(Format format, SharedPacking lesser) {
#if defined(ISA_AMX) || defined(ISA_NEON_DOTPROD)
  const SharedPacking own = plain_in_planes(format, lesser);
#else
  const SharedPacking own = plain_packing(format, *lesser);
#endif
  return own ? own : lesser;
}

SharedPacking encoded(const Encoding& encoding, SharedPacking lesser) {
#if defined(ISA_AMX) || defined(ISA_NEON_I8MM)
  const SharedPacking own = encoded_in_planes(encoding, lesser);
#else
  const SharedPacking own = encoded_packing(encoding, *lesser);
#endif
  return own ? own : lesser;
}

Extension extension = {plain, encoded};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "extension", nullptr, 0, nullptr, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC MODULE_INIT() {
#if defined(ISA_AMX)
  if (!request_tiles()) return PyErr_SetFromErrno(PyExc_OSError);
#endif
  PyObject* const module = PyModule_Create(&definition);
  PyObject* const capsule =
      module ? PyCapsule_New(&extension, Extension::kCapsuleName, nullptr) : nullptr;
  const bool added = capsule && PyModule_AddObjectRef(module, "EXTENSION", capsule) == 0;
  Py_XDECREF(capsule);
  if (added) return module;
  Py_XDECREF(module);
  return nullptr;
}
