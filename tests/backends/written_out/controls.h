// What a test can see and change in a written-out module, through ctypes.
#pragma once

#define CONTROL extern "C" __attribute__((weak, visibility("default")))

CONTROL int faulty = 0;    // if so, unsigned bytes are taken for signed ones, and pairs saturate
CONTROL int refusing = 0;  // if so, the system does not permit AMX
CONTROL int used = 0;      // set by a product
