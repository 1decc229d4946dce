// Runs the scripts that script.py writes.
//
// Every step of a script is a call of a Python function. For the commonest functions there is a
// shortcut here that gives the same result, without the interpreter and without an object for each
// integer. A shortcut declines whatever is unusual, such as an overflow, and then Python decides.

#include <c10/core/DeviceGuard.h>
#include <c10/core/TensorImpl.h>

#include <cmath>

#include "launcher.cpp"

// From Python's stable ABI. Many machines have Python without its headers.
extern "C" {
struct PyMethodDef {
  const char* name;
  PyObject* (*function)(PyObject*, PyObject*);
  int flags;
  const char* doc;
};
extern PyObject _Py_NoneStruct, _Py_TrueStruct, _Py_FalseStruct;
extern PyObject PyLong_Type, PyFloat_Type, PyTuple_Type, PyBytes_Type;
void Py_IncRef(PyObject*), Py_DecRef(PyObject*);
PyObject* PyCFunction_NewEx(PyMethodDef*, PyObject* self, PyObject* module);
PyObject* PyObject_Vectorcall(PyObject*, PyObject* const*, size_t count, PyObject* names);
PyObject *PyObject_Type(PyObject*), *PyObject_GetAttr(PyObject*, PyObject*);
void* PyType_GetSlot(PyObject*, int slot);
int PyObject_IsTrue(PyObject*);
PyObject* PyLong_FromLongLong(long long);
long long PyLong_AsLongLongAndOverflow(PyObject*, int* overflow);
void* PyLong_AsVoidPtr(PyObject*);
double PyFloat_AsDouble(PyObject*);
PyObject *PyTuple_New(ssize_t), *PyTuple_GetItem(PyObject*, ssize_t);
int PyTuple_SetItem(PyObject*, ssize_t, PyObject*);
ssize_t PyTuple_Size(PyObject*), PyBytes_Size(PyObject*);
char* PyBytes_AsString(PyObject*);
void *PyEval_SaveThread(), PyEval_RestoreThread(void*), PyErr_Clear();
void PyErr_SetString(PyObject* kind, const char* message);
extern PyObject* PyExc_RuntimeError;
}

namespace {

// In the order of `_SHORTCUTS` in script.py.
// clang-format off
enum Op : int32_t {
  kAdd, kSubtract, kMultiply, kFloorDivide, kModulo, kOr, kMin, kMax,
  kEqual, kUnequal, kLess, kAtMost, kGreater, kAtLeast, kNegate,
  kIs, kItem, kTuple, kType, kUnless,
  kSize, kStride, kPointer, kRequiresGrad, kIsNeg, kIsLike,
  kLaunch, kRequire, kForbid, kReturn, kCall,
};
// clang-format on

PyObject *const kTrue = &_Py_TrueStruct, *const kFalse = &_Py_FalseStruct;
PyObject *tensor_type, *parameter_type, *name_of_impl;

// An int of 64 bits if `object` is null. For a tensor, `number` remembers its TensorImpl.
struct Value {
  PyObject* object;
  int64_t number;
};

PyObject* type_of(PyObject* object) {
  PyObject* type = PyObject_Type(object);
  Py_DecRef(type);  // The object keeps it alive.
  return type;
}

// Or a NamedTuple: anything that a tuple's own function indexes.
bool is_tuple(PyObject* object) {
  constexpr int kSubscript = 5;  // Py_mp_subscript
  static void* const own = PyType_GetSlot(&PyTuple_Type, kSubscript);
  return PyType_GetSlot(type_of(object), kSubscript) == own;
}

PyObject* shared(PyObject* object) { return Py_IncRef(object), object; }

Value truth(bool holds) { return {shared(holds ? kTrue : kFalse), 0}; }

// Takes over a reference.
Value unboxed(PyObject* object) {
  if (type_of(object) != &PyLong_Type) return {object, 0};
  int overflow;
  int64_t number = PyLong_AsLongLongAndOverflow(object, &overflow);
  if (overflow) return {object, 0};
  Py_DecRef(object);
  return {nullptr, number};
}

// Gives a new reference.
PyObject* boxed(Value const& x) {
  return x.object ? shared(x.object) : PyLong_FromLongLong(x.number);
}

// Null for anything but a plain tensor: a subclass may answer in its own way.
c10::TensorImpl* tensor_in(Value& x) {
  if (!x.object) return nullptr;
  if (!x.number) {
    PyObject* type = type_of(x.object);
    if (type != tensor_type && type != parameter_type) return nullptr;
    PyObject* address = PyObject_GetAttr(x.object, name_of_impl);
    if (!address) return PyErr_Clear(), nullptr;
    x.number = reinterpret_cast<int64_t>(PyLong_AsVoidPtr(address));
    Py_DecRef(address);
  }
  return reinterpret_cast<c10::TensorImpl*>(x.number);
}

// One step: its shortcut, the place of its function, and the places of its operands.
struct Step {
  Op op;
  int32_t function, count, places[];
  Step const* next() const { return reinterpret_cast<Step const*>(places + count); }
};

// Places from 0 up hold the constants. Place -1 holds the argument, and -2 the first step's result.
struct Operands {
  Step const& step;
  Value const* constants;
  Value* variables;
  Value spare;

  Value const& at(int place) const { return place < 0 ? variables[~place] : constants[place]; }
  Value const& operator[](int i) const { return at(step.places[i]); }
  c10::TensorImpl* tensor(int i) {
    int place = step.places[i];
    return tensor_in(place < 0 ? variables[~place] : spare = constants[place]);
  }
};

bool with_integers(Op op, int64_t a, int64_t b, Value& result) {
  int64_t& n = result.number;
  switch (op) {
    case kAdd:
      return !__builtin_add_overflow(a, b, &n);
    case kSubtract:
      return !__builtin_sub_overflow(a, b, &n);
    case kMultiply:
      return !__builtin_mul_overflow(a, b, &n);
    case kFloorDivide:
      return b > 0 && (n = a / b - (a % b < 0), true);
    case kModulo:
      return b > 0 && (n = a % b + (a % b < 0 ? b : 0), true);
    case kOr:
      return n = a | b, true;
    case kMin:
      return n = std::min(a, b), true;
    case kMax:
      return n = std::max(a, b), true;
    case kEqual:
      return result = truth(a == b), true;
    case kUnequal:
      return result = truth(a != b), true;
    case kLess:
      return result = truth(a < b), true;
    case kAtMost:
      return result = truth(a <= b), true;
    case kGreater:
      return result = truth(a > b), true;
    default:
      return result = truth(a >= b), true;
  }
}

bool with_tensor(Op op, Operands& x, Value& result) {
  c10::TensorImpl* tensor = x.tensor(0);
  if (!tensor || !tensor->has_storage()) return false;
  if (tensor->layout() != c10::kStrided || tensor->is_nested()) return false;
  switch (op) {
    case kPointer:
      return result.number = reinterpret_cast<int64_t>(tensor->mutable_data()), true;
    case kRequiresGrad:
      return result = truth(tensor->requires_grad()), true;
    case kIsNeg:
      return result = truth(tensor->is_neg()), true;
    case kIsLike: {
      c10::TensorImpl* example = x.tensor(1);
      if (!example || x[2].object) return false;
      result = truth(tensor->dtype() == example->dtype() && tensor->device() == example->device() &&
                     tensor->dim() == x[2].number);
      return true;
    }
    default: {
      c10::IntArrayRef numbers = op == kSize ? tensor->sizes() : tensor->strides();
      if (x.step.count != 2 || x[1].object || size_t(x[1].number) >= numbers.size()) return false;
      return result.number = numbers[x[1].number], true;
    }
  }
}

template <class Field>
bool put(char*& place, Value const& x) {
  Field field;
  if (!x.object || x.object == kTrue || x.object == kFalse) {
    int64_t number = x.object ? x.object == kTrue : x.number;
    if constexpr (std::is_floating_point_v<Field>) {
      field = double(number);
    } else {
      field = number;
      if (int64_t(field) != number || (number < 0 && std::is_unsigned_v<Field>)) return false;
    }
  } else if (std::is_floating_point_v<Field> && type_of(x.object) == &PyFloat_Type) {
    double number = PyFloat_AsDouble(x.object);
    field = number;
    if (std::isinf(field) && !std::isinf(number)) return false;
  } else {
    return false;
  }
  memcpy(place, &field, sizeof field);
  return place += sizeof field, true;
}

// As Python's `struct.pack`, from operand number `i` on, into bytes that are zero.
bool pack(const char* format, Operands const& x, int i, char* place) {
  for (++format; *format; ++format) {  // It starts with "<".
    int count = 0;
    bool counted = false;
    for (; '0' <= *format && *format <= '9'; counted = true) count = 10 * count + *format++ - '0';
    if (*format == 's') {
      PyObject* bytes = x[i++].object;
      if (!bytes || type_of(bytes) != &PyBytes_Type) return false;
      memcpy(place, PyBytes_AsString(bytes), std::min<size_t>(count, PyBytes_Size(bytes)));
    }
    if (*format == 's' || *format == 'x') {
      place += count;
      continue;
    }
    for (count = counted ? count : 1; count; --count) {
      bool fits = false;
      switch (Value const& value = x[i++]; *format) {
        case '?':
          fits = put<bool>(place, value);
          break;
        case 'i':
          fits = put<int32_t>(place, value);
          break;
        case 'I':
          fits = put<uint32_t>(place, value);
          break;
        case 'q':
          fits = put<int64_t>(place, value);
          break;
        case 'Q':
          fits = put<uint64_t>(place, value);
          break;
        case 'f':
          fits = put<float>(place, value);
          break;
        case 'd':
          fits = put<double>(place, value);
          break;
      }
      if (!fits) return false;
    }
  }
  return true;
}

// The operands are the grid and the values. The fields of script.py's `Launcher` are constants.
bool launched(Operands const& x) {
  struct Launcher {
    Value in_python, function, format, stream, threads, shared_bytes;
  };
  auto& launcher = *reinterpret_cast<Launcher const*>(&x.at(x.step.function));
  Shape shape{nullptr,
              {},
              {uint32_t(launcher.threads.number), 1, 1},
              uint32_t(launcher.shared_bytes.number)};
  auto* grid = reinterpret_cast<char*>(shape.grid);
  for (int i = 0; i < 3; ++i) {
    if (!put<uint32_t>(grid, x[i])) return false;
    if (shape.grid[i] == 0) return true;
  }
  auto& function = *reinterpret_cast<Function const*>(PyBytes_AsString(launcher.function.object));
  auto* parameters = static_cast<char*>(__builtin_alloca(function.bytes + 1));
  memset(parameters, 0, function.bytes);
  if (!pack(PyBytes_AsString(launcher.format.object), x, 3, parameters)) return false;
  PyObject* stream = PyObject_Vectorcall(launcher.stream.object, nullptr, 0, nullptr);
  if (!stream) return PyErr_Clear(), false;
  shape.stream = PyLong_AsVoidPtr(stream);
  Py_DecRef(stream);
  void* thread = PyEval_SaveThread();  // A launch waits while the GPU's queue is full.
  int status = launch(function, shape, parameters);
  PyEval_RestoreThread(thread);
  return status == 0;
}

// Whether the step's shortcut has given the result.
bool shortcut(Operands& x, Value& result) try {
  Op op = x.step.op;
  if (op < kNegate) {
    if (x.step.count != 2 || x[0].object || x[1].object) return false;
    return with_integers(op, x[0].number, x[1].number, result);
  }
  switch (op) {
    case kNegate:
      return !x[0].object && with_integers(kSubtract, 0, x[0].number, result);
    case kIs:
      return x[1].object && (result = truth(x[0].object == x[1].object), true);
    case kItem: {
      PyObject* tuple = x[0].object;
      if (!tuple || !is_tuple(tuple) || x[1].object) return false;
      if (size_t(x[1].number) >= size_t(PyTuple_Size(tuple))) return false;
      return result = unboxed(shared(PyTuple_GetItem(tuple, x[1].number))), true;
    }
    case kTuple:
      if (!(result.object = PyTuple_New(x.step.count))) return PyErr_Clear(), false;
      for (int i = 0; i < x.step.count; ++i) PyTuple_SetItem(result.object, i, boxed(x[i]));
      return true;
    case kType:
      return result.object = shared(x[0].object ? type_of(x[0].object) : &PyLong_Type), true;
    case kUnless:
      return x[0].object == kTrue && !x[2].object && (result = x[2], true);
    case kLaunch:
      return launched(x);
    case kCall:
      return false;
    default:
      return with_tensor(op, x, result);
  }
} catch (std::exception const&) {  // Of torch's. Python will meet it too, and raise it properly.
  return false;
}

// Null if the function raises an exception.
PyObject* call(Operands const& x) {
  int count = x.step.count;
  auto** arguments = static_cast<PyObject**>(__builtin_alloca((count + 1) * sizeof(PyObject*)));
  for (int i = 0; i < count; ++i) arguments[i] = boxed(x[i]);
  PyObject* result = PyObject_Vectorcall(x.at(x.step.function).object, arguments, count, nullptr);
  for (int i = 0; i < count; ++i) Py_DecRef(arguments[i]);
  return result;
}

// The constants follow it, and then the steps.
struct Header {
  int32_t constants, steps, gpu, unused;
};

// Sets `last` to the last variable that has a value.
PyObject* run_steps(Header const& script, Value* variables, Value*& last) {
  auto* constants = reinterpret_cast<Value const*>(&script + 1);
  for (auto* step = reinterpret_cast<Step const*>(constants + script.constants);;
       step = step->next()) {
    Operands x{*step, constants, variables};
    if (step->op == kReturn) return boxed(x[0]);
    if (step->op == kRequire || step->op == kForbid) {
      PyObject* object = x[0].object;
      int holds = !object ? x[0].number != 0 : object == kTrue ? 1 : PyObject_IsTrue(object);
      if (holds < 0) return nullptr;
      if (holds != (step->op == kRequire)) return shared(&_Py_NoneStruct);
      continue;
    }
    Value result{};
    if (!shortcut(x, result)) {
      PyObject* object = call(x);
      if (!object) return nullptr;
      result = unboxed(object);
    }
    *++last = result;
  }
}

// `self` is (the script's bytes, what keeps its constants alive).
PyObject* run(PyObject* self, PyObject* given) try {
  auto& script = *reinterpret_cast<Header const*>(PyBytes_AsString(PyTuple_GetItem(self, 0)));
  c10::OptionalDeviceGuard device;
  if (script.gpu >= 0) device.reset_device(c10::Device(c10::kCUDA, script.gpu));
  auto* variables = static_cast<Value*>(__builtin_alloca((script.steps + 1) * sizeof(Value)));
  Value* last = variables;
  *last = {given, 0};
  PyObject* result = run_steps(script, variables, last);
  for (; last != variables; --last) {
    if (last->object) Py_DecRef(last->object);
  }
  return result;
} catch (std::exception const& error) {
  return PyErr_SetString(PyExc_RuntimeError, error.what()), nullptr;
}

}  // namespace

// The arguments are torch.Tensor, torch.nn.Parameter and "_cdata".
extern "C" void prepare(PyObject* tensor, PyObject* parameter, PyObject* name) {
  tensor_type = shared(tensor), parameter_type = shared(parameter), name_of_impl = shared(name);
}

// A Python function that runs this script.
extern "C" PyObject* function_of(PyObject* script) {
  constexpr int kOneArgument = 8;
  static PyMethodDef method{"script", run, kOneArgument, nullptr};
  return PyCFunction_NewEx(&method, script, nullptr);
}
