// The Python module, built once for each instruction set. _portable.pyi describes it.
//
// Calling a kernel's method only checks and binds its arguments, and gives an operation. `run`
// executes a list of operations without the GIL, so a whole forward pass can be one call.
#include <cfenv>
#include <functional>
#include <memory>

#include "bindings.h"
#include "cache_bindings.h"
#include "indexed_bindings.h"
#include "ngram_bindings.h"
#include "processor.h"

namespace {

struct Operation {
  Arrays arrays;
  std::function<void(Pool&, const CheckedBatch&)> run;
};

struct Runner {
  explicit Runner(int threads) : pool(threads) {}
  Arrays board;
  Pool pool;
  std::mutex in_use;
  Extensions extensions;
};

struct KernelsObject {
  PyObject ob_base;
  Runner* runner;
};

class WithoutGil {
 public:
  ~WithoutGil() { PyEval_RestoreThread(state_); }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

// Another library may have told this thread to flush subnormals to zero, which would change bits.
// The pool's threads inherit the mode in which they are started.
class StandardArithmetic {
 public:
  StandardArithmetic() {
    std::fegetenv(&callers_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~StandardArithmetic() { std::fesetenv(&callers_); }

 private:
  std::fenv_t callers_;
};

template <class Body>
PyObject* translating_errors(Body body) {
  try {
    return body();
  } catch (const PythonError&) {
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

constexpr char kOperationName[] = "operation";

template <auto Bind>
PyObject* make_operation(PyObject* self, PyObject* args) {
  return translating_errors([&] {
    auto operation = std::make_unique<Operation>();
    operation->arrays.extensions = reinterpret_cast<KernelsObject*>(self)->runner->extensions;
    operation->run = Bind(operation->arrays, args);
    PyObject* const capsule = PyCapsule_New(operation.get(), kOperationName, [](PyObject* self) {
      delete static_cast<Operation*>(PyCapsule_GetPointer(self, kOperationName));
    });
    if (capsule) operation.release();
    return capsule;
  });
}

PyObject* run(PyObject* self, PyObject* args) {
  return translating_errors([&] {
    PyObject *capsules, *fields = Py_None;
    parse(args, "O!|O", &PyTuple_Type, &capsules, &fields);
    std::vector<const Operation*> operations(PyTuple_Size(capsules));
    for (size_t i = 0; i < operations.size(); ++i) {
      operations[i] = static_cast<Operation*>(
          PyCapsule_GetPointer(PyTuple_GetItem(capsules, Py_ssize_t(i)), kOperationName));
      if (!operations[i]) throw PythonError{};
    }
    Arrays arrays;
    const CheckedBatch batch = fields == Py_None ? CheckedBatch() : CheckedBatch(arrays, fields);
    {
      Runner& runner = *reinterpret_cast<KernelsObject*>(self)->runner;
      const WithoutGil released;
      const StandardArithmetic standard;
      const std::lock_guard lock(runner.in_use);
      for (const Operation* operation : operations) operation->run(runner.pool, batch);
    }
    return Py_NewRef(Py_None);
  });
}

PyObject* join_board(PyObject* self, PyObject* args) {
  return translating_errors([&] {
    PyObject* array;
    int own, processors;
    parse(args, "Oii", &array, &own, &processors);
    Runner& runner = *reinterpret_cast<KernelsObject*>(self)->runner;
    const Table<uint64_t> slots = runner.board.table<uint64_t>(array);
    require(slots.rows == 1 && own >= 0 && own < slots.width, "the board has no such slot");
    runner.pool.join_board(slots.data, slots.width, own, processors);
    return Py_NewRef(Py_None);
  });
}

PyObject* allowed_threads(PyObject* self, PyObject*) {
  return PyLong_FromLong(reinterpret_cast<KernelsObject*>(self)->runner->pool.allowed());
}

PyObject* measure_matrix(PyObject*, PyObject* args) {
  return translating_errors([&] {
    PyObject* parts;
    int inputs, gated;
    parse(args, "Oip", &parts, &inputs, &gated);
    return PyLong_FromSize_t(describe_matrix(parts, inputs, gated, {}).bytes);
  });
}

PyObject* measure_kv_block(PyObject*, PyObject* args) {
  return translating_errors([&] {
    int format, heads, head_dim, latent;
    parse(args, "iiii", &format, &heads, &head_dim, &latent);
    const KvCache cache = Arrays::describe_kv_cache(format, heads, head_dim, latent);
    return PyLong_FromSize_t(kv_block_bytes(cache));
  });
}

PyObject* measure_indexed_block(PyObject*, PyObject* args) {
  return translating_errors([&] {
    int format;
    PyObject* shape;
    parse(args, "iO", &format, &shape);
    return PyLong_FromSize_t(indexed_block_bytes(describe_indexed_cache(format, shape)));
  });
}

// Python never unloads the module that it points into.
const Extension* extension_in(PyObject* capsule) {
  const void* const extension = PyCapsule_GetPointer(capsule, Extension::kCapsuleName);
  if (!extension) throw PythonError{};
  return static_cast<const Extension*>(extension);
}

PyObject* create(PyTypeObject* type, PyObject* args, PyObject*) {
  return translating_errors([&] {
    int threads;
    PyObject* capsules = nullptr;
    parse(args, "i|O", &threads, &capsules);
    require(threads > 0, "threads must be positive");
    const StandardArithmetic standard;
    auto runner = std::make_unique<Runner>(threads);
    if (capsules) runner->extensions = parse_each(capsules, extension_in);
    PyObject* const self = PyType_GenericAlloc(type, 0);
    if (self) reinterpret_cast<KernelsObject*>(self)->runner = runner.release();
    return self;
  });
}

void destroy(PyObject* self) {
  PyObject* const type = reinterpret_cast<PyObject*>(Py_TYPE(self));
  delete reinterpret_cast<KernelsObject*>(self)->runner;
  PyObject_Free(self);
  Py_DECREF(type);
}

// The portable build is asked if it is there, and otherwise the only one. So this function and
// loading the module must stay free of vector code: give no global a constructor that computes.
PyObject* runnable_instruction_sets(PyObject*, PyObject*) {
  PyObject* names = PyList_New(0);
  for_each_instruction_set([&](const char* name) {
    PyObject* const text = names ? PyUnicode_FromString(name) : nullptr;
    if (!text || PyList_Append(names, text) < 0) Py_CLEAR(names);
    Py_XDECREF(text);
  });
  return names;
}

PyMethodDef kernel_methods[] = {
    {"matrix_bytes", measure_matrix, METH_VARARGS, nullptr},
    {"kv_block_bytes", measure_kv_block, METH_VARARGS, nullptr},
    {"pack", make_operation<bind_pack>, METH_VARARGS, nullptr},
    {"fit", make_operation<bind_fit>, METH_VARARGS, nullptr},
    {"embed", make_operation<bind_embed>, METH_VARARGS, nullptr},
    {"linear", make_operation<bind_linear>, METH_VARARGS, nullptr},
    {"linear_by_head", make_operation<bind_linear_by_head>, METH_VARARGS, nullptr},
    {"rms_norm", make_operation<bind_rms_norm>, METH_VARARGS, nullptr},
    {"grouped_norm", make_operation<bind_grouped_norm>, METH_VARARGS, nullptr},
    {"layer_norm", make_operation<bind_layer_norm>, METH_VARARGS, nullptr},
    {"softcap", make_operation<bind_softcap>, METH_VARARGS, nullptr},
    {"multiply", make_operation<bind_multiply>, METH_VARARGS, nullptr},
    {"mix", make_operation<bind_mix>, METH_VARARGS, nullptr},
    {"rope_and_store", make_operation<bind_rope_and_store>, METH_VARARGS, nullptr},
    {"rope_queries", make_operation<bind_rope_queries>, METH_VARARGS, nullptr},
    {"attend", make_operation<bind_attend>, METH_VARARGS, nullptr},
    {"indexed_block_bytes", measure_indexed_block, METH_VARARGS, nullptr},
    {"store_indexed", make_operation<bind_store_indexed>, METH_VARARGS, nullptr},
    {"attend_indexed", make_operation<bind_attend_indexed>, METH_VARARGS, nullptr},
    {"embed_ngrams", make_operation<bind_embed_ngrams>, METH_VARARGS, nullptr},
    {"root_scores", make_operation<bind_root_scores>, METH_VARARGS, nullptr},
    {"convolve", make_operation<bind_convolve>, METH_VARARGS, nullptr},
    {"delta_rule", make_operation<bind_delta_rule>, METH_VARARGS, nullptr},
    {"mamba2", make_operation<bind_mamba2>, METH_VARARGS, nullptr},
    {"sample", make_operation<bind_sample>, METH_VARARGS, nullptr},
    {"score", make_operation<bind_score>, METH_VARARGS, nullptr},
    {"join_board", join_board, METH_VARARGS, nullptr},
    {"allowed_threads", allowed_threads, METH_NOARGS, nullptr},
    {"run", run, METH_VARARGS, nullptr},
    {},
};

PyType_Slot kernel_slots[] = {
    {Py_tp_new, reinterpret_cast<void*>(create)},
    {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
    {Py_tp_methods, kernel_methods},
    {},
};

PyType_Spec kernel_type = {"engine_core.backends.cpu.Kernels", sizeof(KernelsObject), 0,
                           Py_TPFLAGS_DEFAULT, kernel_slots};

PyMethodDef functions[] = {
    {"runnable_instruction_sets", runnable_instruction_sets, METH_NOARGS, nullptr},
    {},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "kernels", nullptr, -1, functions, nullptr, nullptr, nullptr, nullptr};

}  // namespace

// setup.py defines MODULE_INIT as this build's PyInit_ name.
PyMODINIT_FUNC MODULE_INIT() {
  PyObject* const module = PyModule_Create(&definition);
  PyObject* const type = module ? PyType_FromSpec(&kernel_type) : nullptr;
  const bool added = type && PyModule_AddObjectRef(module, "Kernels", type) == 0 &&
                     PyModule_AddIntConstant(module, "BLOCK_SIZE", kBlockSize) == 0;
  Py_XDECREF(type);
  if (added) return module;
  Py_XDECREF(module);
  return nullptr;
}
