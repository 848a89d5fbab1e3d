// What a random program has seen: one line for each driver call, and nothing that may differ
// between two runs, such as an address.
#pragma once

#include <cstdint>
#include <string>

#include "interpose/driver/cuda_abi.h"

class Transcript {
 public:
  /// Says whether the call succeeded.
  bool call(const char* name, CUresult result) {
    ++calls_;
    text_ += '\n';
    text_ += name;
    see(result);
    return result == CUDA_SUCCESS;
  }

  template <class... Values>
  void see(Values... values) {
    ((text_ += ' ', text_ += std::to_string(static_cast<std::int64_t>(values))), ...);
  }

  size_t calls() const { return calls_; }
  const std::string& text() const { return text_; }

 private:
  size_t calls_ = 0;
  std::string text_;
};

#define CALL(name, ...) seen_.call(#name, name(__VA_ARGS__))
