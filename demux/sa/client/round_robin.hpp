// Round-robin selection from a map that may gain or lose entries between two selections.
#pragma once

#include <map>

namespace madtun {

// Returns the entry after `last`, wrapping around at the end. `entries` must not be empty.
template <class Key, class Value>
auto select_round_robin(std::map<Key, Value>& entries, const Key& last) {
  const auto next = entries.upper_bound(last);
  return next != entries.end() ? next : entries.begin();
}

}  // namespace madtun
