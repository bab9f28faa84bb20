// The router's state that persists across a restart of the service.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "mad/mad.hpp"
#include "mad/port.hpp"

namespace madtun {

struct PersistentState {
  // An alias GUID that may be registered with the SA. If `vf` is empty, it is to be released.
  struct Alias {
    enum class Origin : uint8_t {
      configured,
      assigned,
      generated
    };  // By the operator, the SM, or madtun.

    // As `slot`: `guid` is not registered, but the SM once assigned it to a VF.
    static constexpr uint8_t kUsedBefore = 255;

    std::string vf;
    Guid guid;
    Origin origin{};
    // While `guid` is zero: the slot for which the SM has been requested to assign a GUID.
    // Otherwise the slot that the GUID last held, which gives it priority in a full table.
    uint8_t slot = 0;
    auto operator<=>(const Alias&) const = default;
  };

  // The SA request that restores a VF's membership, service record or subscription.
  struct Request {
    std::string vf;
    Octets<kMadSize> mad;
    auto operator<=>(const Request&) const = default;
  };

  struct Connection {
    static constexpr size_t kWireIdOffset = 4;
    static constexpr size_t kSizeInJson = 136;            // state.json has only the first bytes.
    static constexpr size_t kSizeWithoutAddresses = 150;  // Before version 0.3.0.

    std::string vf;
    Octets<182> bytes;  // See cm/connection_codec.cpp.

    uint32_t get_wire_id() const { return *view_as<Be32>(Bytes(bytes).subspan(kWireIdOffset)); }
    auto operator<=>(const Connection&) const = default;
  };

  std::vector<Alias> aliases;
  std::vector<Request> requests;
  std::vector<Connection> connections;
  // The port that these records belong to. The service sets it, and the router does not use it.
  std::optional<PortIdentity> port;

  bool operator==(const PersistentState&) const = default;
};

// A connection is identified by its wire ID, and any other record by all of its fields.
using StoredRecord =
    std::variant<PersistentState::Alias, PersistentState::Request, PersistentState::Connection>;

}  // namespace madtun
