// The stored format of a connection, which allows it to be closed after a restart of the service.
// Every later release must be able to read it.
#pragma once

#include "demux/cm/connection_table.hpp"

namespace madtun {

inline bool is_persistent(const Connection& connection) {
  return !connection.is_sidr && connection.state != CmState::closed;
}

PersistentState::Connection encode_connection(const Vf& vf, const Connection& connection);
// Returns std::nullopt if the role, the state or the wire ID in `record` is invalid.
std::optional<Connection> decode_connection(VfId vf, const PersistentState::Connection& record);

// Hashes the payload of a REQ or SIDR_REQ. The result is part of the stored format.
uint64_t compute_request_digest(const Mad& request);

}  // namespace madtun
