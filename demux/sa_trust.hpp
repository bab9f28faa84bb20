// The trust level that the SA grants the service, as detected so far.
#pragma once

#include <cstdint>
#include <optional>

namespace madtun {

struct SaTrust {
  // The state of the key in `sa_key_file`. The SA ignores every request with a wrong key, so a
  // rejected key is omitted from requests.
  enum class Key : uint8_t { none, unverified, accepted, rejected };

  Key key = Key::none;
  // Whether the SA ignores most requests that lack its key. Empty until that is known.
  std::optional<bool> is_hardened;

  bool has_key() const { return key == Key::unverified || key == Key::accepted; }
  // Whether the service is limited to the requests that a hardened SA serves without a key.
  bool is_restricted() const { return is_hardened == true && !has_key(); }
  bool operator==(const SaTrust&) const = default;
};

}  // namespace madtun
