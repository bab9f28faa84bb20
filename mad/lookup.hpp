// Lookups that the standard associative containers lack.
#pragma once

#include <ranges>

namespace madtun {

// Returns the value for `key`, or a value-initialized one (null or zero) if `key` is absent.
template <class Map, class Value = Map::mapped_type>
Value get_or_default(const Map& map, const typename Map::key_type& key) {
  const auto it = map.find(key);
  return it != map.end() ? it->second : Value();
}

// Returns a view of the values that `multimap` has for `key`.
auto find_values(const auto& multimap, const auto& key) {
  const auto [first, end] = multimap.equal_range(key);
  return std::ranges::subrange(first, end) | std::views::values;
}

}  // namespace madtun
