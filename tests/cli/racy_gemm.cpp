// Linked into a copy of the command line, this takes the place of the barrier that the library's pipelines
// use. The GEMM then has a real race, for `--check` to find.
#include "wavesmith/builder/builder.hpp"

void wavesmith::Builder::barrier_keeping_copies(SourceLocation /*where*/) const {}
