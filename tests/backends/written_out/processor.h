// The system's permission to use AMX.
#pragma once

#include <cerrno>

#include "controls.h"

inline bool request_tiles() {
  errno = EPERM;
  return !refusing;
}
