#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

namespace madtun {

// The VFs that a client may examine. A VF is identified by VfPolicy::instance, which changes with
// its owner, so a scope never includes a later VF of the same name or one that was transferred.
class VfScope {
 public:
  VfScope() = default;  // Includes all VFs.
  explicit VfScope(std::vector<uint64_t> instances) : instances_(std::move(instances)) {
    std::ranges::sort(*instances_);
  }

  // If true, a reply must also omit everything about ports and the service that other VFs affect.
  bool is_restricted() const { return instances_.has_value(); }
  bool contains(uint64_t instance) const {
    return !instances_ || std::ranges::binary_search(*instances_, instance);
  }

 private:
  std::optional<std::vector<uint64_t>> instances_;
};

}  // namespace madtun
