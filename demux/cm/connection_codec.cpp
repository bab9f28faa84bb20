#include "demux/cm/connection_codec.hpp"

#include <algorithm>
#include <bit>

namespace madtun {
namespace {

// A state is stored as its index in this array, not as its enumerator value.
constexpr CmState kStoredStates[] = {CmState::resolving,   CmState::requested,   CmState::replied,
                                     CmState::unconfirmed, CmState::established, CmState::closing};

struct StoredConnection {
  uint8_t is_passive, state_index, is_loopback, remaining_rep_count;
  CommId wire_id, guest_id, peer_id;
  Peer peer;
  Pkey pkey;
  GidEntry local;
  Partition partition;
  Gid peer_gid;
  Connection::Endpoint alternate;
  Guid peer_ca_guid;
  Be32 peer_qp;
  Be64 service_id, request_digest;
  Be32 timeout_seconds;
  // The following fields are zero in a connection that was migrated from state.json.
  CmProcessId process;
  Be32 guest_qp;
  Be16 src_port;
  Gid local_address, peer_address;
};
static_assert(offsetof(StoredConnection, local_address) ==
              PersistentState::Connection::kSizeWithoutAddresses);
static_assert(offsetof(StoredConnection, process) == PersistentState::Connection::kSizeInJson);
static_assert(offsetof(StoredConnection, wire_id) == PersistentState::Connection::kWireIdOffset);

}  // namespace

// MurmurHash64A with a fixed seed. std::hash is unsuitable: its result depends on the compiler.
uint64_t compute_request_digest(const Mad& request) {
  constexpr uint64_t kMultiplier = 0xc6a4'a793'5bd1'e995, kSeed = 0xc70f'6907;
  struct MadBlocks {
    MadHeader header;
    std::array<Be64, (kMadSize - sizeof(MadHeader)) / 8> payload;
  };
  const auto mix_bits = [](uint64_t value) { return value ^ value >> 47; };
  uint64_t hash = kSeed ^ sizeof(MadBlocks::payload) * kMultiplier;
  for (const uint64_t block : request.view<MadBlocks>().payload) {
    hash = (hash ^ mix_bits(std::byteswap(block) * kMultiplier) * kMultiplier) * kMultiplier;
  }
  return mix_bits(mix_bits(hash) * kMultiplier);
}

PersistentState::Connection encode_connection(const Vf& vf, const Connection& connection) {
  const auto state_index = std::ranges::find(kStoredStates, connection.state) - kStoredStates;
  const auto stored = StoredConnection(
      connection.role == Role::passive, static_cast<uint8_t>(state_index),
      connection.route.is_loopback, connection.remaining_rep_count, connection.wire_id,
      connection.guest_id, connection.peer_id, connection.route.peer, connection.route.pkey,
      connection.route.local, connection.partition, connection.peer_gid, connection.alternate,
      connection.peer_ca_guid, connection.peer_qp, connection.service_id, connection.request_digest,
      static_cast<uint32_t>(connection.timeout / 1s), connection.process, connection.guest_qp,
      connection.src_port, connection.local_address, connection.peer_address);
  return {vf.policy.name, std::bit_cast<decltype(PersistentState::Connection::bytes)>(stored)};
}

std::optional<Connection> decode_connection(VfId vf, const PersistentState::Connection& record) {
  const auto stored = std::bit_cast<StoredConnection>(record.bytes);
  const uint8_t index = stored.state_index;
  const bool is_valid_state = index > 0 && index < std::size(kStoredStates);
  if (stored.is_passive > 1 || !is_valid_state || !stored.wire_id) return std::nullopt;
  return Connection{.vf = vf,
                    .process = stored.process,
                    .role = stored.is_passive != 0 ? Role::passive : Role::active,
                    .state = kStoredStates[index],
                    .wire_id = stored.wire_id,
                    .guest_id = stored.guest_id,
                    .peer_id = stored.peer_id,
                    .route = {stored.peer, stored.pkey, stored.local, stored.is_loopback != 0},
                    .partition = stored.partition,
                    .peer_gid = stored.peer_gid,
                    .alternate = stored.alternate,
                    .peer_ca_guid = stored.peer_ca_guid,
                    .guest_qp = stored.guest_qp,
                    .peer_qp = stored.peer_qp,
                    .service_id = stored.service_id,
                    .src_port = stored.src_port,
                    .local_address = stored.local_address,
                    .peer_address = stored.peer_address,
                    .request_digest = stored.request_digest,
                    .remaining_rep_count = stored.remaining_rep_count,
                    .timeout = std::chrono::seconds(+stored.timeout_seconds)};
}

}  // namespace madtun
