// Releases the GIL for a scope, on threads that may outlast the interpreter.
#pragma once

#include <Python.h>
#include <unistd.h>

namespace feedline {

// Python before 3.14 ends a daemon thread that asks for the GIL during the exit by unwinding its stack, which aborts
// the process if it meets a C++ destructor. Such a thread is put to sleep here instead, as later Pythons do.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      for (;;) pause();
    }
  }

 private:
  PyThreadState* state_;
};

}  // namespace feedline
