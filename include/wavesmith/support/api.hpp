#pragma once

// Marks a namespace block as public. Everything else in the library, LLVM above all, stays hidden.
#define WAVESMITH_API [[gnu::visibility("default")]]
