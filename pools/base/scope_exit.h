// A scope guard for cleanup that has no RAII type of its own.
#pragma once

namespace spillway {

/// Runs `action` when the scope ends, whether normally or by an exception.
template <class Action>
class ScopeExit {
 public:
  explicit ScopeExit(Action action) : action_(action) {}
  ScopeExit(ScopeExit&&) = delete;
  ~ScopeExit() { action_(); }  // NOLINT(bugprone-exception-escape)

 private:
  Action action_;
};

}  // namespace spillway
