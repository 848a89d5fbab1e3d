// The final report of a Go program. Go's runtime exits with a raw system call, so it runs no
// `atexit` handlers and never reaches Spillway's hook of `_exit`.
#pragma once

namespace spillway {

/// If the main program is written in Go, patches its `runtime.exit` in memory to write the final
/// report before exiting. Only the first call does anything.
void report_at_go_exit() noexcept;

}  // namespace spillway
