// A Go program ends by a system call of its own, so it runs no exit handler and calls no `_exit`.
#pragma once

namespace spillway {

/// If the program is written in Go, sends its runtime's `exit` through Spillway, for the report.
void report_at_go_exit() noexcept;

}  // namespace spillway
