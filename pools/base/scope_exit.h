#pragma once

namespace spillway {

/// Runs `action` at the end of its scope, also when an exception leaves it.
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
