// Has a Python program search its own heap for holders, the variables that keep its tensors alive,
// and gives the result to the reporter. The search itself is scripts/spillway/heap.
#pragma once

#include <string>

namespace spillway {

/// Call this when a request has spilled or been refused. It starts a search the first time, and
/// again whenever the live memory has grown by a quarter. It doesn't wait for the search.
void search_for_holders_if_due();

/// The report thread's answer to `spillway snapshot --holders`, which first starts a search if
/// `starts` is set. The answer is "searching", "done", or the reason why there are no holders.
std::string answer_holders_command(bool starts);

}  // namespace spillway
